package sqltest

import (
	"context"
	"database/sql"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/sqlstore"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/internal/testenv/testdb"
)

const shortLease = 3 * time.Second

// onPostgres is for what database/sql decides, which no dialect changes.
var onPostgres = map[string]testdb.Variant{"PostgreSQL": testdb.Plain["PostgreSQL"]}

// crowd is handlers that compete with their stores for one pool.
type crowd struct {
	db      *sql.DB
	guards  []*testenv.Guard
	events  testenv.Events
	started atomic.Int64
}

func newCrowd(t *testing.T, d testdb.Database, db *sql.DB, stores int) *crowd {
	c := &crowd{db: db}
	for range stores {
		store := newStore(t, db, sqlstore.Config{Dialect: d.Dialect})
		c.guards = append(c.guards, testenv.NewGuard(t, store, dedup.Config{Namespace: "n", Lease: shortLease, Observer: c.events.Observe}))
	}
	return c
}

// start runs n handlers. The function that it returns waits for them, and checks
// that each kept its lease and was recorded.
func (c *crowd) start(t *testing.T, n int, handler func(context.Context) error) (finish func()) {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	var wg sync.WaitGroup
	var failed atomic.Int64
	for i := range n {
		wg.Go(func() {
			_, err := c.guards[i%len(c.guards)].Do(ctx, dedup.Call{Key: fmt.Sprint(i)}, func(ctx context.Context) ([]byte, error) {
				c.started.Add(1)
				return nil, handler(ctx)
			})
			if err != nil {
				failed.Add(1)
			}
		})
	}
	return func() {
		wg.Wait()
		cancel()
		assert.Zero(t, failed.Load(), "failed calls")
		assert.Zero(t, c.events.Count(dedup.LeaseLost, dedup.Unrecorded), "lost leases")
		assert.Equal(t, n, testdb.Count(t, c.db, "SELECT count(*) FROM dedup_records WHERE state = 2"), "done records")
	}
}

func (c *crowd) awaitStarted(t *testing.T, n int) {
	testenv.AwaitCount(t, "running handlers", n, func() int { return int(c.started.Load()) })
}

// holdFor returns a handler that holds a connection for d.
func (c *crowd) holdFor(d time.Duration) func(context.Context) error {
	return func(ctx context.Context) error {
		conn, err := c.db.Conn(ctx)
		if err != nil {
			return err
		}
		time.Sleep(d)
		return conn.Close()
	}
}

// holdUntil returns a handler that holds a connection until release is closed.
func (c *crowd) holdUntil(release <-chan struct{}) func(context.Context) error {
	return func(ctx context.Context) error {
		conn, err := c.db.Conn(ctx)
		if err != nil {
			return err
		}
		defer conn.Close()
		return until(release)(ctx)
	}
}

// until returns a handler that needs no connection.
func until(release <-chan struct{}) func(context.Context) error {
	return func(ctx context.Context) error {
		select {
		case <-release:
			return nil
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

func awaitInUse(t *testing.T, db *sql.DB, n int) {
	t.Helper()
	testenv.Await(t, 30*time.Second, "the pool", func() error {
		if inUse := db.Stats().InUse; inUse != n {
			return fmt.Errorf("%d connections are in use, not %d", inUse, n)
		}
		return nil
	})
}

func TestLeasesSurviveHandlersThatFillThePool(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, _ *sql.DB) {
		c := newCrowd(t, d, d.Open(t, 5), 1)
		c.start(t, 48, c.holdFor(1500*time.Millisecond))()
		awaitInUse(t, c.db, 0)
	}, onPostgres, map[string]testdb.Variant{"MariaDB": testdb.Plain["MariaDB"]})
}

// The stores leave the handlers all but one connection, however many they are.
func TestStoresShareASmallPoolWhoseLimitIsSetLate(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, _ *sql.DB) {
		c := newCrowd(t, d, d.Open(t, 0), 3)
		c.db.SetMaxOpenConns(2)
		c.start(t, 3, c.holdFor(shortLease))()
	}, onPostgres)
}

func TestLeasesSurviveOnAPoolOfOne(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, _ *sql.DB) {
		c := newCrowd(t, d, d.Open(t, 1), 1)
		c.start(t, 48, c.holdFor(150*time.Millisecond))()
	}, onPostgres, map[string]testdb.Variant{"SQLite": testdb.Plain["SQLite"]})
}

func TestLeaseSurvivesOtherUsersOfThePool(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, _ *sql.DB) {
		c := newCrowd(t, d, d.Open(t, 3), 1)
		c.start(t, 1, func(ctx context.Context) error {
			var wg sync.WaitGroup
			for range 100 {
				wg.Go(func() { _ = c.holdFor(200 * time.Millisecond)(ctx) })
			}
			wg.Wait()
			return context.Cause(ctx)
		})()
	}, onPostgres)
}

func TestLimitDropsToOneWhileHandlersRun(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, _ *sql.DB) {
		c := newCrowd(t, d, d.Open(t, 4), 1)
		release := make(chan struct{})
		finish := c.start(t, 8, until(release))
		c.awaitStarted(t, 8)
		c.db.SetMaxOpenConns(1)
		ctx, cancel := context.WithTimeout(t.Context(), 5*time.Second)
		defer cancel()
		assert.NoError(t, c.db.PingContext(ctx))
		close(release)
		finish()
	}, onPostgres)
}

func TestHandlersThatNeedTwoConnectionsDoNotDeadlock(t *testing.T) {
	for name, size := range map[string]struct{ conns, handlers, atOnce int }{
		"one on a pool of two":     {2, 1, 1},
		"two on a pool of three":   {3, 2, 2},
		"in turn on a pool of two": {2, 8, 1},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			d := testdb.Postgres().Create(t)
			c := newCrowd(t, d, d.Open(t, size.conns), 1)
			turns := make(chan struct{}, size.atOnce)
			c.start(t, size.handlers, func(ctx context.Context) error {
				turns <- struct{}{}
				defer func() { <-turns }()
				conn, err := c.db.Conn(ctx)
				if err != nil {
					return err
				}
				defer conn.Close()
				time.Sleep(100 * time.Millisecond)
				return c.db.PingContext(ctx)
			})()
		})
	}
}

// No handler lets go of a connection, so the store must win its own place back.
func TestLeasesSurviveABrokenConnectionOnAFullPool(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, _ *sql.DB) {
		db, proxy := throughProxy(t, d)
		db.SetMaxOpenConns(3)
		c := newCrowd(t, d, db, 1)
		release := make(chan struct{})
		finish := c.start(t, 3, c.holdUntil(release))
		c.awaitStarted(t, 3)
		time.Sleep(shortLease / 2)
		proxy.Cut()
		time.Sleep(shortLease + time.Second)
		close(release)
		finish()
	}, testdb.Servers)
}

func TestStoreSurvivesARestart(t *testing.T) {
	t.Parallel()
	server := testdb.StartPostgres(t)
	d := server.Create(t)
	c := newCrowd(t, d, d.Open(t, 3), 1)
	claims := make([]dedup.Op, 3)
	for i := range claims {
		claims[i] = dedup.Op{Verb: dedup.Claim, ID: dedup.ID{Key: fmt.Sprint(i)}, Owner: dedup.Owner{1}, TTL: time.Hour}
	}
	store := newStore(t, c.db, sqlstore.Config{Dialect: d.Dialect})
	replies, err := store.Apply(t.Context(), claims)
	require.NoError(t, err)
	require.True(t, replies[0].Applied)

	server.Crash()
	replies, err = store.Apply(t.Context(), claims)
	require.NoError(t, err)
	require.Error(t, replies[0].Err)
	server.Start()

	release := make(chan struct{})
	finish := c.start(t, 12, c.holdUntil(release))
	time.Sleep(shortLease + time.Second)
	close(release)
	finish()
}

func TestStoreGivesItsConnectionBack(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, _ *sql.DB) {
		db := d.Open(t, 3)
		first := newStore(t, db, sqlstore.Config{Dialect: d.Dialect})
		second := newStore(t, db, sqlstore.Config{Dialect: d.Dialect})
		claim := func(store *sqlstore.Store, ttl time.Duration) {
			ops := make([]dedup.Op, 3)
			for i := range ops {
				ops[i] = dedup.Op{Verb: dedup.Claim, ID: dedup.ID{Key: fmt.Sprint(i)}, Owner: dedup.Owner{1}, TTL: ttl}
			}
			replies, err := store.Apply(t.Context(), ops)
			require.NoError(t, err)
			require.Equal(t, dedup.Reply{Applied: true}, replies[0])
		}

		claim(first, time.Hour)
		assert.Equal(t, 1, db.Stats().InUse)
		claim(first, time.Second)
		awaitInUse(t, db, 0) // The claims were abandoned, and have expired.

		claim(second, time.Hour)
		require.NoError(t, first.Close())
		require.NoError(t, first.Close())
		assert.Equal(t, 1, db.Stats().InUse, "the second store still needs it")
		require.NoError(t, second.Close())
		assert.Zero(t, db.Stats().InUse)

		claim(second, time.Hour) // Work that outlives Close is still recorded.
		assert.Zero(t, db.Stats().InUse)
	}, onPostgres)
}

// A call that waits for a row's lock must not hold up the store's other calls.
func TestStoreCallsRunSideBySide(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, db *sql.DB) {
		store := newStore(t, db, sqlstore.Config{Dialect: d.Dialect})
		ops := make([]dedup.Op, 8)
		for i := range ops {
			ops[i] = dedup.Op{Verb: dedup.Claim, ID: dedup.ID{Key: fmt.Sprint(i)}, Owner: dedup.Owner{1}, TTL: time.Hour}
		}
		_, err := store.Apply(t.Context(), ops)
		require.NoError(t, err)

		admin := d.Open(t, 2)
		tx, err := admin.BeginTx(t.Context(), nil)
		require.NoError(t, err)
		_, err = tx.Exec("SELECT id FROM dedup_records FOR UPDATE")
		require.NoError(t, err)
		var wg sync.WaitGroup
		for _, op := range ops {
			wg.Go(func() {
				if replies, err := store.Apply(t.Context(), []dedup.Op{op}); assert.NoError(t, err) {
					assert.Equal(t, dedup.Reply{Applied: true}, replies[0])
				}
			})
		}
		testenv.AwaitCount(t, "calls at the database", len(ops), func() int {
			return testdb.Count(t, admin, "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'")
		})
		require.NoError(t, tx.Rollback())
		wg.Wait()
	}, onPostgres)
}
