package faults

import (
	"database/sql"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/consumer"
	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/inbox"
	"github.com/watermilldedup/watermill-dedup/dedup/memstore"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/internal/testenv/testdb"
)

// One process commits a message at a time and the other in batches. The tables
// have no unique key, so a doubled effect would show as a row too many.
func TestInboxIsExactlyOnce(t *testing.T) {
	orders, kills := 600, 4
	if testenv.Soak {
		orders, kills = 10_000, 20
	}
	for name, start := range map[string]func(testenv.TB) *testdb.Server{
		"PostgreSQL": testdb.StartPostgres, "MariaDB": testdb.StartMariaDB, "MySQL": testdb.StartMySQL,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			server, cache := start(t), testenv.StartRedis(t)
			database := server.Create(t)
			db := database.Open(t, 8)
			testdb.Exec(t, db, "CREATE TABLE orders (id INT)", "CREATE TABLE shipments (id INT)")

			c, j := newChild(t)
			c.Redis, c.Database, c.Retry, c.Outbox = cache.Addr, &database, true, true
			startDownstream(t, c.Queue+"_out", db, database)
			batching := c
			batching.Batch = true
			children := []*testenv.Process{j.start(c), j.start(batching)}

			dice, all := rand.New(rand.NewPCG(1, 1)), testenv.Orders(orders, 1)
			for round := range kills {
				// The second copies come a round late, when Redis has forgotten the first.
				broker().Publish(t, c.Queue, all[max(0, round-1)*orders/kills:(round+1)*orders/kills]...)
				j.await(len(j.of("settled"))+1+dice.IntN(orders/kills/4), "settled")
				victim := children[dice.IntN(2)]
				victim.Kill()
				require.NoError(t, cache.Admin.FlushAll(t.Context()).Err())
				if round == kills/2 {
					server.Crash()
					server.Start()
				}
				ready := len(j.of("ready"))
				victim.Start()
				j.await(ready+1, "ready")
			}
			broker().Publish(t, c.Queue, all[(kills-1)*orders/kills:]...)

			count := func(query string) (n int) {
				_ = db.QueryRow(query).Scan(&n) // a pooled connection may date from before the restart
				return n
			}
			j.await(2*orders, "settled")
			testenv.AwaitCount(t, "orders", orders, func() int { return count("SELECT count(DISTINCT id) FROM orders") })
			testenv.AwaitCount(t, "shipments", orders, func() int { return count("SELECT count(DISTINCT id) FROM shipments") })
			awaitDrained(t, broker(), c.Queue)
			assert.Equal(t, []int{orders, orders, orders},
				[]int{count("SELECT count(DISTINCT id) FROM orders"), count("SELECT count(*) FROM orders"), count("SELECT count(*) FROM shipments")})
			assert.Empty(t, j.of("dead_lettered"))
		})
	}
}

// startDownstream ships each order that the outbox announces.
func startDownstream(t *testing.T, queue string, db *sql.DB, d testdb.Database) {
	in, err := inbox.New(t.Context(), db, inbox.Config{Namespace: "shipping", Dialect: d.Dialect})
	require.NoError(t, err)
	t.Cleanup(func() { _ = in.Close() })
	guard := testenv.NewGuard(t, memstore.New(memstore.Config{}), dedup.Config{Retention: time.Millisecond})
	c, err := consumer.New(consumer.Config{URL: broker().URL(), Guard: guard.Guard, Logger: guard.Log.Logger()})
	require.NoError(t, err)
	c.Handle(queue, in.Handler(func(msg *message.Message, tx *sql.Tx) error {
		_, err := tx.Exec("INSERT INTO shipments VALUES (" + string(msg.Payload) + ")")
		return err
	}))
	testenv.Start(t, c)
}
