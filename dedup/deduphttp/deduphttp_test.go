package deduphttp_test

import (
	"bytes"
	"compress/gzip"
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/klauspost/compress/gzhttp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/deduphttp"
	"github.com/watermilldedup/watermill-dedup/dedup/inbox"
	"github.com/watermilldedup/watermill-dedup/dedup/redisstore"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/internal/testenv/testdb"
)

func TestMain(m *testing.M) { testenv.Main(m) }

var redisServer = testenv.Shared(testenv.StartRedis)

func userOf(r *http.Request) string { return r.Header.Get("User") }

type site struct {
	*testenv.Guard
	t     *testing.T
	url   string
	proxy *testenv.Proxy
	runs  atomic.Int32
}

// serve serves handler behind the middleware, and that behind outer.
func serve(t *testing.T, config deduphttp.Config, handler http.HandlerFunc, outer ...func(http.Handler) http.Handler) *site {
	s := &site{t: t, proxy: testenv.StartProxy(t, redisServer().Addr)}
	s.Guard = testenv.NewGuard(t, redisstore.New(testenv.RedisClient(t, s.proxy.Addr), redisstore.Config{}), dedup.Config{})
	config.Caller = userOf
	middleware, err := deduphttp.New(s.Guard.Guard, config)
	require.NoError(t, err)
	h := middleware(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		s.runs.Add(1)
		handler(w, r)
	}))
	for _, wrap := range outer {
		h = wrap(h)
	}
	s.listen(h)
	return s
}

func (s *site) listen(h http.Handler) {
	server := httptest.NewUnstartedServer(h)
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.Start()
	s.t.Cleanup(server.Close)
	s.url = server.URL
}

type answer struct {
	status  int
	header  http.Header
	trailer http.Header
	body    string
}

// start sends "METHOD path" as ann with the key k, unless headers say otherwise.
func (s *site) start(ctx context.Context, target, body string, headers ...string) (*http.Response, error) {
	method, path, _ := strings.Cut(target, " ")
	r, _ := http.NewRequestWithContext(ctx, method, s.url+path, io.MultiReader(strings.NewReader(body)))
	r.Header = http.Header{"User": {"ann"}, "Idempotency-Key": {"k"}}
	for i := 0; i < len(headers); i += 2 {
		r.Header.Set(headers[i], headers[i+1])
		if headers[i+1] == "" {
			r.Header.Del(headers[i])
		}
	}
	return (&http.Transport{DisableCompression: true, DisableKeepAlives: true}).RoundTrip(r)
}

func (s *site) do(target, body string, headers ...string) answer {
	response, err := s.start(s.t.Context(), target, body, headers...)
	if err != nil {
		return answer{}
	}
	defer response.Body.Close()
	text, _ := io.ReadAll(response.Body)
	return answer{response.StatusCode, response.Header, response.Trailer, string(text)}
}

func (s *site) post(headers ...string) answer { return s.do("POST /orders", "", headers...) }

func (a answer) replayed() bool { return a.header.Get("Idempotent-Replayed") == "true" }

func assertProblem(t *testing.T, got answer, status int, code string) {
	t.Helper()
	var document struct {
		Type, Title, Detail, Code string
		Status                    int
	}
	require.NoError(t, json.Unmarshal([]byte(got.body), &document), got.body)
	assert.Equal(t, []any{status, status, code, "application/problem+json", "about:blank", http.StatusText(status)},
		[]any{got.status, document.Status, document.Code, got.header.Get("Content-Type"), document.Type, document.Title})
	assert.NotEmpty(t, document.Detail)
}

func echo(w http.ResponseWriter, r *http.Request) {
	w.WriteHeader(http.StatusCreated)
	_, _ = io.Copy(w, r.Body)
}

func TestReplayHasTheSameResponseButNoCookies(t *testing.T) {
	var requests atomic.Int32
	s := serve(t, deduphttp.Config{}, func(w http.ResponseWriter, r *http.Request) {
		w.WriteHeader(http.StatusEarlyHints)
		w.Header()["Link"] = []string{"a", "b"}
		w.Header()["set-cookie"] = []string{"lower=1"}
		w.Header().Set("Trailer", "Checksum")
		w.Header().Set("Keep-Alive", "timeout=5")
		w.Header().Del("Removed")
		http.SetCookie(w, &http.Cookie{Name: "session", Value: "secret"})
		echo(w, r)
		w.Header().Set("Too-Late", "1")
		w.Header().Set("Checksum", "abc")
	}, func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Request-Id", fmt.Sprint(requests.Add(1)))
			w.Header().Set("Removed", "1")
			next.ServeHTTP(w, r)
		})
	})
	first, second := s.do("POST /orders", "<html>"), s.do("POST /orders", "<html>")
	assert.Len(t, first.header["Set-Cookie"], 2)
	assert.Equal(t, "abc", first.trailer.Get("Checksum"))
	assert.Equal(t, "text/html; charset=utf-8", first.header.Get("Content-Type"))
	assert.Empty(t, first.header.Get("Too-Late")+first.header.Get("Removed")+first.header.Get("Idempotent-Replayed"))
	second.header.Del("Date")
	assert.Equal(t, answer{status: 201, body: "<html>", header: http.Header{
		"Link": {"a", "b"}, "Content-Type": {"text/html; charset=utf-8"}, "Content-Length": {"6"}, "Idempotent-Replayed": {"true"}, "Request-Id": {"2"},
	}}, second)
	assert.EqualValues(t, 1, s.runs.Load())
}

func TestRecordBelongsToCallerMethodAndPath(t *testing.T) {
	s := serve(t, deduphttp.Config{}, echo, func(next http.Handler) http.Handler {
		mux := http.NewServeMux()
		mux.Handle("/", next)
		mux.Handle("/v2/", http.StripPrefix("/v2", next))
		return mux
	})
	for _, replayed := range []bool{false, true} {
		for _, target := range []string{"POST /orders", "PUT /orders", "PATCH /orders", "DELETE /orders", "POST /refunds", "POST /v2/orders"} {
			for _, user := range []string{"ann", "bob"} {
				got := s.do(target, user, "User", user)
				assert.Equal(t, []any{user, replayed}, []any{got.body, got.replayed()}, target)
			}
		}
		assert.False(t, s.do("GET /orders", "").replayed())
	}
	status, err := s.Inspect(t.Context(), "http", deduphttp.RecordKey("ann", "POST", "/orders", "k"))
	require.NoError(t, err)
	assert.Equal(t, dedup.Done, status.State)
}

func TestKeyForms(t *testing.T) {
	s := serve(t, deduphttp.Config{}, echo)
	assert.False(t, s.post("Idempotency-Key", `a"b`).replayed())
	assert.True(t, s.post("Idempotency-Key", `"a\"b"`).replayed())
	assert.True(t, s.post("Idempotency-Key", `"a\"b";v=1`, "X-Idempotency-Key", `a"b`).replayed())
	assert.True(t, s.post("Idempotency-Key", "", "X-Idempotency-Key", `a"b`).replayed())
	assert.Equal(t, 201, s.post("Idempotency-Key", strings.Repeat("k", 255)).status)
}

func TestRefusals(t *testing.T) {
	s := serve(t, deduphttp.Config{MaxBody: 10}, echo)
	assertProblem(t, s.post("Idempotency-Key", ""), 400, "key_missing")
	for _, key := range []string{strings.Repeat("k", 256), `""`, `"open`, `"a"b`, `"\n"`} {
		assertProblem(t, s.post("Idempotency-Key", key), 400, "key_invalid")
	}
	assertProblem(t, s.post("X-Idempotency-Key", "another"), 400, "key_invalid")
	assertProblem(t, s.post("User", ""), 403, "caller_unknown")
	assertProblem(t, s.do("POST /orders", "12345678901"), 413, "body_too_large")
	assert.Zero(t, s.runs.Load())

	assert.Equal(t, 201, s.do("POST /orders?a", "b").status)
	assertProblem(t, s.do("POST /orders?a", "c"), 422, "key_reused")
	assertProblem(t, s.do("POST /orders?ab", ""), 422, "key_reused")

	s.proxy.Down.Store(true)
	s.proxy.Cut()
	down := s.post("Idempotency-Key", "new")
	assertProblem(t, down, 503, "store_unavailable")
	assert.NotContains(t, down.body, "127.0.0.1")
	assert.EqualValues(t, 1, s.runs.Load())
}

func TestKeyMayBeOptional(t *testing.T) {
	s := serve(t, deduphttp.Config{AllowKeyless: true}, echo)
	for range 2 {
		assert.Equal(t, 201, s.post("Idempotency-Key", "").status)
		assert.Equal(t, 201, s.post().status)
	}
	assert.EqualValues(t, 3, s.runs.Load())
}

func TestRetryWhileTheFirstRuns(t *testing.T) {
	for _, wait := range []time.Duration{dedup.NoWait, 0} {
		release := make(chan struct{})
		s := serve(t, deduphttp.Config{Wait: wait}, func(w http.ResponseWriter, r *http.Request) { <-release; echo(w, r) })
		var first sync.WaitGroup
		first.Go(func() { assert.Equal(t, 201, s.post().status) })
		s.Events.Await(t, 1, dedup.Started)
		assertProblem(t, s.do("POST /orders", "other"), 422, "key_reused")
		if wait == dedup.NoWait {
			busy := s.post()
			assertProblem(t, busy, 409, "in_progress")
			assert.Equal(t, "1", busy.header.Get("Retry-After"))
			close(release)
		} else {
			time.AfterFunc(100*time.Millisecond, func() { close(release) })
			assert.True(t, s.post().replayed())
		}
		first.Wait()
	}
}

func TestWaitersAreBounded(t *testing.T) {
	s := serve(t, deduphttp.Config{Wait: time.Minute, MaxWaiters: 3}, echo)
	for round := range 2 { // The second finds that the places were given back.
		key, statuses := fmt.Sprint(round), make(chan int)
		call := dedup.Call{Scope: "http", Key: deduphttp.RecordKey("ann", "POST", "/orders", key)}
		_, _ = s.Do(t.Context(), call, func(context.Context) ([]byte, error) {
			for range 10 {
				go func() { statuses <- s.post("Idempotency-Key", key).status }()
			}
			for range 7 {
				assert.Equal(t, 409, <-statuses)
			}
			assert.Equal(t, 201, s.post("Idempotency-Key", "other"+key).status)
			return nil, errors.ErrUnsupported
		})
		for range 3 {
			assert.Equal(t, 201, <-statuses)
		}
	}
	assert.EqualValues(t, 4, s.runs.Load())
}

func TestWhichResponsesAreKept(t *testing.T) {
	handler := func(w http.ResponseWriter, r *http.Request) {
		var status int
		_, _ = fmt.Sscan(r.Header.Get("Idempotency-Key"), &status)
		w.WriteHeader(status) // which panics for 0
	}
	for keepAll, kept := range map[bool][]bool{false: {true, true, false, false, false}, true: {true, true, true, true, false}} {
		var config deduphttp.Config
		if keepAll {
			config.Keep = func(int) bool { return true }
		}
		s := serve(t, config, handler)
		for i, status := range []int{204, 303, 400, 500, 0} {
			assert.Equal(t, status, s.post("Idempotency-Key", fmt.Sprint(status)).status)
			again := s.post("Idempotency-Key", fmt.Sprint(status))
			assert.Equal(t, []any{status, kept[i]}, []any{again.status, again.replayed()})
		}
	}
}

// The handler sends all it has and then dawdles; the client must not get a whole
// answer before the record is stored.
func TestWholeAnswerMeansReplay(t *testing.T) {
	for name, size := range map[string]int{"no body": 0, "declared length": 10, "too large to store": 100_000} {
		t.Run(name, func(t *testing.T) {
			s := serve(t, deduphttp.Config{MaxResponse: 1000}, func(w http.ResponseWriter, _ *http.Request) {
				w.Header().Set("Content-Length", fmt.Sprint(size))
				w.Header().Set("Location", "/orders/1")
				for range 10 {
					_, _ = w.Write(bytes.Repeat([]byte("x"), size/10))
				}
				assert.NoError(t, http.NewResponseController(w).Flush())
				time.Sleep(100 * time.Millisecond)
			})
			assert.Equal(t, strings.Repeat("x", size), s.post().body)
			again := s.post()
			assert.Equal(t, "/orders/1", again.header.Get("Location"))
			if size > 1000 {
				assertProblem(t, again, 410, "response_not_stored")
			} else {
				assert.True(t, again.replayed())
			}
			assert.EqualValues(t, 1, s.runs.Load())
		})
	}
}

func TestDisconnectDoesNotTruncateTheRecord(t *testing.T) {
	gone, rest := make(chan struct{}), strings.Repeat("x", 1<<20-5)
	s := serve(t, deduphttp.Config{Wait: time.Minute}, func(w http.ResponseWriter, r *http.Request) {
		control := http.NewResponseController(w)
		assert.NoError(t, control.SetWriteDeadline(time.Now().Add(time.Minute)))
		_, _ = io.WriteString(w, "first")
		assert.NoError(t, control.Flush())
		<-gone
		time.Sleep(50 * time.Millisecond)
		_, err := io.WriteString(w, rest)
		assert.NoError(t, errors.Join(err, control.Flush(), r.Context().Err()))
	})
	response, err := s.start(t.Context(), "POST /orders", "")
	require.NoError(t, err)
	_, err = io.ReadFull(response.Body, make([]byte, 5)) // the flush came through
	require.NoError(t, errors.Join(err, response.Body.Close()))
	close(gone)
	assert.True(t, s.post().body == "first"+rest)
	assert.EqualValues(t, 1, s.runs.Load())
}

func TestHandlerThatGivesUpIsNotASuccess(t *testing.T) {
	var patient atomic.Bool
	s := serve(t, deduphttp.Config{}, func(w http.ResponseWriter, r *http.Request) {
		if !patient.Swap(true) {
			<-r.Context().Done()
			return
		}
		echo(w, r)
	}, func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			ctx, cancel := context.WithTimeout(r.Context(), time.Second)
			defer cancel()
			next.ServeHTTP(w, r.WithContext(ctx))
		})
	})
	assertProblem(t, s.post(), 503, "interrupted")
	assert.Equal(t, 201, s.post().status)
}

func TestBodyReadByOuterMiddleware(t *testing.T) {
	s := serve(t, deduphttp.Config{Logger: new(testenv.Log).Logger()}, echo, func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			_ = r.ParseForm()
			if n, _ := io.Copy(io.Discard, r.Body); n > 0 {
				r.ContentLength = n
			}
			next.ServeHTTP(w, r)
		})
	})
	form := []string{"Content-Type", "application/x-www-form-urlencoded"}
	assert.Equal(t, 201, s.do("POST /orders", "amount=1", form...).status)
	assert.True(t, s.do("POST /orders", "amount=1", form...).replayed())
	assertProblem(t, s.do("POST /orders", "amount=999", form...), 422, "key_reused")
	assertProblem(t, s.do("POST /other", "not a form"), 500, "internal")
}

func TestHijackedRequestNeverRunsTwice(t *testing.T) {
	s := serve(t, deduphttp.Config{Wait: time.Minute}, func(w http.ResponseWriter, _ *http.Request) {
		if conn, _, err := http.NewResponseController(w).Hijack(); assert.NoError(t, err) {
			_, _ = io.WriteString(conn, "HTTP/1.0 200 OK\r\n\r\nraw")
			_ = conn.Close()
		}
	})
	assert.Equal(t, "raw", s.post().body)
	assertProblem(t, s.post(), 410, "response_not_stored")
}

func TestCompressionOnEitherSide(t *testing.T) {
	text := strings.Repeat("order ", 1000)
	compress := func(h http.Handler) http.Handler { return gzhttp.GzipHandler(h) }
	for name, s := range map[string]*site{
		"inside":  serve(t, deduphttp.Config{}, gzhttp.GzipHandler(http.HandlerFunc(echo))),
		"outside": serve(t, deduphttp.Config{}, echo, compress),
		"both":    serve(t, deduphttp.Config{}, gzhttp.GzipHandler(http.HandlerFunc(echo)), compress),
	} {
		for i, accepts := range [][]string{{"br, gzip;q=0.5", "", "gzip;q=0", "gzip"}, {"", "gzip"}} {
			for _, accept := range accepts {
				got := s.do("POST /orders", text, "Idempotency-Key", fmt.Sprint(i), "Accept-Encoding", accept)
				zipped := got.header.Get("Content-Encoding") == "gzip"
				if accept == "" || accept == "gzip;q=0" || i == 0 {
					assert.Equal(t, accept != "" && accept != "gzip;q=0", zipped, "%s, %q", name, accept)
				}
				if zipped {
					reader, err := gzip.NewReader(strings.NewReader(got.body))
					require.NoError(t, err)
					plain, _ := io.ReadAll(reader)
					got.body = string(plain)
				}
				assert.Equal(t, text, got.body, "%s, %q", name, accept)
			}
		}
		assert.EqualValues(t, 2, s.runs.Load())
	}
}

func TestTransactionalHandler(t *testing.T) {
	d, db := testdb.Plain["PostgreSQL"].Create(t)
	testdb.Exec(t, db, "CREATE TABLE orders (item TEXT UNIQUE DEFERRABLE INITIALLY DEFERRED)")
	in, err := inbox.New(t.Context(), db, inbox.Config{Namespace: "n", Dialect: d.Dialect, Isolation: sql.LevelSerializable})
	require.NoError(t, err)
	defer in.Close()
	handler, err := deduphttp.NewTx(in, deduphttp.Config{Caller: userOf, Logger: new(testenv.Log).Logger()}, func(w http.ResponseWriter, r *http.Request, tx *sql.Tx) error {
		item, _ := io.ReadAll(r.Body)
		_, err := tx.Exec("INSERT INTO orders VALUES ($1)", item)
		if string(item) == "sold out" {
			w.WriteHeader(http.StatusConflict)
		}
		_, _ = w.Write(item)
		return errors.Join(err, http.NewResponseController(w).Flush())
	})
	require.NoError(t, err)
	s := &site{t: t}
	s.listen(handler)

	var wg sync.WaitGroup
	for range 10 {
		wg.Go(func() { assert.Equal(t, "book", s.do("POST /orders", "book").body) })
	}
	wg.Wait()
	assertProblem(t, s.do("POST /orders", "pen"), 422, "key_reused")
	assert.Equal(t, 409, s.do("POST /orders", "sold out", "Idempotency-Key", "2").status)
	assertProblem(t, s.do("POST /orders", "book", "Idempotency-Key", "3"), 500, "internal") // its commit fails
	assert.Equal(t, 1, testdb.Count(t, db, "SELECT count(*) FROM orders"))
}

func TestCallerIsRequired(t *testing.T) {
	_, err := deduphttp.New(serve(t, deduphttp.Config{}, echo).Guard.Guard, deduphttp.Config{})
	require.ErrorContains(t, err, "Caller is required")
}
