package examples

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptrace"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/bwmarrin/snowflake"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/internal/testenv/shop"
	"github.com/watermilldedup/watermill-dedup/internal/testenv/testdb"
)

type answer struct {
	status int
	body   string
}

var client = &http.Client{Timeout: time.Minute, Transport: &http.Transport{DisableKeepAlives: true}}

func send(r *http.Request) (answer, error) {
	response, err := client.Do(r)
	if err != nil {
		return answer{}, err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	return answer{response.StatusCode, string(body)}, err
}

type customer struct {
	t         *testing.T
	name, url string
	hangsUp   bool // as soon as a request is sent
}

func (c customer) do(method, path, body string, headers ...string) answer {
	ctx, cancel := context.WithCancel(c.t.Context())
	defer cancel()
	if c.hangsUp {
		ctx = httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{WroteRequest: func(httptrace.WroteRequestInfo) { time.AfterFunc(2*time.Millisecond, cancel) }})
	}
	r, _ := http.NewRequestWithContext(ctx, method, c.url+path, strings.NewReader(body))
	r.SetBasicAuth(c.name, "")
	for i := 0; i < len(headers); i += 2 {
		r.Header.Set(headers[i], headers[i+1])
	}
	got, err := send(r)
	if err != nil {
		assert.True(c.t, c.hangsUp, err)
		return answer{}
	}
	return got
}

func (c customer) order(key, number, item string) answer {
	return c.do("POST", "/orders", fmt.Sprintf(`{"number":%q,"item":%q}`, number, item), "Idempotency-Key", key)
}

func (a answer) id() string {
	var order struct{ ID string }
	_ = json.Unmarshal([]byte(a.body), &order)
	return order.ID
}

func (c customer) awaitState(order answer, state string) {
	testenv.Await(c.t, time.Minute, "an order to be "+state, func() error {
		if got := c.do("GET", "/orders/"+order.id(), ""); !strings.Contains(got.body, state) {
			return fmt.Errorf("%v is %v", order, got)
		}
		return nil
	})
}

// atOnce runs n requests together, and counts their answers and their statuses.
func atOnce(n int, request func(i int) answer) (answers map[answer]int, statuses map[int]int) {
	answers, statuses = map[answer]int{}, map[int]int{}
	var mu sync.Mutex
	var wg sync.WaitGroup
	for i := range n {
		wg.Go(func() {
			got := request(i)
			mu.Lock()
			defer mu.Unlock()
			answers[got]++
			statuses[got.status]++
		})
	}
	wg.Wait()
	return answers, statuses
}

func TestPayments(t *testing.T) {
	t.Parallel()
	s := shop.Start(t, broker(), testdb.Postgres(), testenv.Addr(t), testenv.Addr(t))
	as := func(t *testing.T, name string, i int) customer { return customer{t: t, name: name, url: s.URLs[i%2]} }
	count := func(query string) int { return testdb.Count(t, s.DB, query) }
	books := func() (books map[string]int) {
		text, _ := get(s.Provider + "/books")
		_ = json.Unmarshal([]byte(text), &books)
		return books
	}

	t.Run("200 clients send one order five times", func(t *testing.T) {
		atOnce(200, func(n int) answer {
			successes, _ := atOnce(5, func(i int) (got answer) {
				c := as(t, fmt.Sprint("client", n), i)
				c.hangsUp = i == n%5
				for range 100 {
					got = c.order("key", "A1", "book")
					if got.status != http.StatusConflict && !c.hangsUp {
						break
					}
					c.hangsUp = false
					time.Sleep(300 * time.Millisecond)
				}
				assert.Equal(t, http.StatusCreated, got.status, got.body)
				return got
			})
			assert.Len(t, successes, 1, "every success for one key is identical")
			return answer{}
		})
		testenv.AwaitCount(t, "paid orders", 200, func() int { return count("SELECT count(*) FROM orders WHERE state = 'paid'") })
		assert.Equal(t, 200, count("SELECT count(*) FROM orders"))
		assert.Equal(t, 800, count("SELECT quantity FROM stock WHERE item = 'book'"))
		assert.Equal(t, map[string]int{"calls": 200, "charges": 200}, books())
	})

	t.Run("the order number holds when keys do not", func(t *testing.T) {
		answers, statuses := atOnce(10, func(i int) answer { return as(t, "numbers", i).order(fmt.Sprint(i), "A1", "book") })
		assert.Equal(t, map[int]int{201: 10}, statuses)
		assert.Len(t, answers, 1)
	})

	t.Run("a form is submitted once, and its order has a Snowflake ID", func(t *testing.T) {
		fields := regexp.MustCompile(`value="(\w+)"`).FindAllStringSubmatch(as(t, "former", 0).do("GET", "/checkout", "").body, -1)
		require.Len(t, fields, 2)
		answers, statuses := atOnce(20, func(i int) answer {
			return as(t, "former", 1).do("POST", "/checkout", "item=book&idempotency_token="+fields[0][1]+"&number="+fields[1][1]+strconv.Itoa(i),
				"Content-Type", "application/x-www-form-urlencoded")
		})
		assert.Equal(t, map[int]int{202: 1, 409: 19}, statuses)
		for got := range answers {
			if got.status == http.StatusAccepted {
				as(t, "former", 0).awaitState(got, "paid")
				id, err := snowflake.ParseString(got.id())
				require.NoError(t, err)
				assert.EqualValues(t, 1, id.Int64()>>12&1023, "the instance's node")
			}
		}
	})

	t.Run("a customer's lock answers 429", func(t *testing.T) {
		tx, err := s.DB.Begin() // stalls whoever gets the lock
		require.NoError(t, err)
		_, err = tx.Exec("SELECT FROM stock WHERE item = 'book' FOR UPDATE")
		require.NoError(t, err)
		var refused testenv.Ledger
		_, statuses := atOnce(5, func(i int) answer {
			got := as(t, "hasty", i).order(fmt.Sprint(i), fmt.Sprint("A", i), "book")
			if refused.Add("") == 4 {
				assert.NoError(t, tx.Rollback())
			}
			return got
		})
		assert.Equal(t, map[int]int{201: 1, 429: 4}, statuses)
	})

	t.Run("stock is never oversold", func(t *testing.T) {
		_, statuses := atOnce(30, func(i int) answer { return as(t, fmt.Sprint("collector", i), i).order("key", "A1", "print") })
		assert.Equal(t, map[int]int{201: 5, 409: 25}, statuses)
		assert.Zero(t, count("SELECT quantity FROM stock WHERE item = 'print'"))
	})

	t.Run("a refused charge is compensated", func(t *testing.T) {
		atOnce(5, func(i int) answer {
			got := as(t, "dreamer", i).order(fmt.Sprint(i), "A1", "yacht")
			as(t, "dreamer", i).awaitState(got, "cancelled")
			return got
		})
		assert.Equal(t, 1, count("SELECT quantity FROM stock WHERE item = 'yacht'"))
	})

	t.Run("a callback's first answer is replayed", func(t *testing.T) {
		testdb.Exec(t, s.DB, "INSERT INTO orders VALUES (7, 'ann', 'A7', 'book', 'pending')")
		report := `{"payment_id":"p7","order_id":"7"}`
		assert.Equal(t, 403, as(t, "ann", 0).do("POST", "/callbacks/payment", report).status)
		answers, _ := atOnce(20, func(i int) answer {
			return as(t, "", i).do("POST", "/callbacks/payment", report, "Authorization", "Bearer "+shop.Secret)
		})
		require.Len(t, answers, 1)
		for got := range answers {
			assert.Contains(t, got.body, `"accepted":true`)
		}
	})

	t.Run("an order is refunded once", func(t *testing.T) {
		order := as(t, "sorry", 0).order("key", "A1", "book")
		as(t, "sorry", 0).awaitState(order, "paid")
		_, statuses := atOnce(20, func(i int) answer {
			return as(t, "sorry", i).do("POST", "/orders/"+order.id()+"/refunds", fmt.Sprintf(`{"number":"R%d"}`, i/5))
		})
		assert.Equal(t, map[int]int{201: 5, 409: 15}, statuses)
		assert.Equal(t, 1, count("SELECT count(*) FROM refunds"))
		testenv.AwaitCount(t, "the refund", 1, func() int { return books()["refunds"] })
	})
}
