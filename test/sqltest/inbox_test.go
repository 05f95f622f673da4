package sqltest

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/inbox"
	"github.com/watermilldedup/watermill-dedup/dedup/memstore"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/internal/testenv/testdb"
)

var errBoom = errors.New("boom")

// newInbox also creates effects, a table with no unique key, so that a doubled
// effect shows.
func newInbox(t *testing.T, db *sql.DB, config inbox.Config) *inbox.Inbox {
	config.Namespace = "n"
	testenv.Await(t, time.Minute, "the table", func() error {
		_, err := db.Exec("CREATE TABLE IF NOT EXISTS effects (name VARCHAR(100))")
		return err
	})
	in, err := inbox.New(t.Context(), db, config)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, in.Close()) })
	return in
}

func effect(tx *sql.Tx, name string) error {
	_, err := tx.Exec(fmt.Sprintf("INSERT INTO effects VALUES ('%x')", name))
	return err
}

func effecting(name, result string, err error) func(context.Context, *sql.Tx) ([]byte, error) {
	return func(_ context.Context, tx *sql.Tx) ([]byte, error) {
		return []byte(result), errors.Join(effect(tx, name), err)
	}
}

func assertEffects(t *testing.T, db *sql.DB, n int) {
	t.Helper()
	assert.Equal(t, n, testdb.Count(t, db, "SELECT count(DISTINCT name) FROM effects"), "lost")
	assert.Equal(t, n, testdb.Count(t, db, "SELECT count(*) FROM effects"), "doubled")
}

// Each key is delivered three times at once, and fails the first time after writing.
func TestConcurrentDuplicatesCommitOnce(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, db *sql.DB) {
		var events testenv.Events
		in := newInbox(t, db, inbox.Config{Dialect: d.Dialect, Observer: events.Observe})
		var tries testenv.Ledger
		handle := in.Handler(func(msg *message.Message, tx *sql.Tx) error {
			if err := effect(tx, msg.UUID); err != nil || tries.Add(msg.UUID) > 1 {
				return err
			}
			if len(msg.UUID)%2 == 0 {
				msg.Nack()
				return nil
			}
			return errBoom
		})
		keys := []string{"a", "A", "a ", "a\x00", "a\x00b", "a\x00c", "\xff", "\xfe", "'", `\`}
		var wg sync.WaitGroup
		for i := range 3 * len(keys) {
			wg.Go(func() { _ = handle(message.NewMessage(keys[i/3], nil)) })
		}
		wg.Wait()
		assertEffects(t, db, len(keys))
		for _, outcome := range []dedup.Outcome{dedup.RolledBack, dedup.Committed, dedup.AlreadyCommitted} {
			assert.Equal(t, len(keys), events.Count(outcome), outcome)
		}
	}, testdb.Plain, testdb.Unusual, testdb.Pooled)
}

func TestBadMessageFailsAloneInABatch(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, db *sql.DB) {
		in := newInbox(t, db, inbox.Config{Dialect: d.Dialect, MaxBatch: 40}).With(dedup.MiddlewareConfig{ComparePayload: true})
		var largest atomic.Int64
		batch := func(_ context.Context, messages []*message.Message, tx *sql.Tx) error {
			largest.Store(max(largest.Load(), int64(len(messages))))
			for _, msg := range messages {
				if err := effect(tx, msg.UUID); err != nil {
					return err
				}
				switch msg.UUID {
				case "13":
					return errBoom
				case "57":
					panic("bad message")
				}
			}
			return nil
		}
		replicas := []message.NoPublishHandlerFunc{in.BatchHandler(batch), in.BatchHandler(batch)}
		require.NoError(t, replicas[0](message.NewMessage("99", []byte("first"))))

		var wg sync.WaitGroup
		for i := range 300 {
			wg.Go(func() {
				switch id, err := i/3, replicas[i%2](message.NewMessage(fmt.Sprint(i/3), nil)); id {
				case 13:
					assert.ErrorIs(t, err, errBoom)
				case 57:
					assert.ErrorContains(t, err, "bad message")
				case 99:
					assert.ErrorIs(t, err, dedup.ErrConflict)
				default:
					assert.NoError(t, err)
				}
			})
		}
		wg.Wait()
		assertEffects(t, db, 98)
		assert.Greater(t, largest.Load(), int64(1))
		assert.LessOrEqual(t, largest.Load(), int64(40))
	}, testdb.Plain, testdb.Unusual, testdb.Pooled)
}

func TestDoStoresItsResult(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, db *sql.DB) {
		in, call := newInbox(t, db, inbox.Config{Dialect: d.Dialect}), dedup.Call{Key: "a", Fingerprint: []byte("x")}
		assert.Panics(t, func() {
			_, _ = in.Do(t.Context(), call, func(ctx context.Context, tx *sql.Tx) ([]byte, error) { panic(effect(tx, dedup.StableKey(ctx))) })
		})
		for i, result := range []string{"first", "second"} {
			got, err := in.Do(t.Context(), call, effecting("a", result, nil))
			require.NoError(t, err)
			assert.Equal(t, dedup.Result{Data: []byte("first"), Replayed: i > 0}, got)
		}
		call.Fingerprint = []byte("y")
		_, err := in.Do(t.Context(), call, nil)
		require.ErrorIs(t, err, dedup.ErrConflict)

		for i := range 2 { // an expired marker is absent, purged or not
			_, err = in.Do(t.Context(), dedup.Call{Key: "brief", Retention: time.Millisecond}, effecting(fmt.Sprint(i), "", nil))
			require.NoError(t, err)
			time.Sleep(10 * time.Millisecond)
		}
		assertEffects(t, db, 3)
	}, testdb.Plain)
}

func TestCallersTransaction(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, db *sql.DB) {
		in := newInbox(t, db, inbox.Config{Dialect: d.Dialect})
		for _, step := range []struct {
			err              error
			commit, replayed bool
		}{{nil, false, false}, {errBoom, true, false}, {nil, true, false}, {nil, true, true}} {
			tx, err := db.Begin()
			require.NoError(t, err)
			got, err := in.DoTx(t.Context(), tx, dedup.Call{Key: "a"}, effecting("a", "ok", step.err))
			require.ErrorIs(t, err, step.err)
			assert.Equal(t, step.replayed, got.Replayed)
			require.NoError(t, map[bool]func() error{true: tx.Commit, false: tx.Rollback}[step.commit]())
		}
		assertEffects(t, db, 1)
	}, testdb.Plain)
}

func TestDeadlockIsRetried(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, db *sql.DB) {
		in := newInbox(t, db, inbox.Config{Dialect: d.Dialect})
		testdb.Exec(t, db, "CREATE TABLE accounts (id INT PRIMARY KEY, n INT)", "INSERT INTO accounts VALUES (0, 0), (1, 0)")
		var tries testenv.Ledger
		var holding, wg sync.WaitGroup
		holding.Add(2)
		for i := range 2 {
			wg.Go(func() {
				_, err := in.Do(t.Context(), dedup.Call{Key: fmt.Sprint(i)}, func(_ context.Context, tx *sql.Tx) ([]byte, error) {
					_, err := tx.Exec(fmt.Sprint("UPDATE accounts SET n = n + 1 WHERE id = ", i))
					if tries.Add(fmt.Sprint(i)) == 1 {
						holding.Done()
						holding.Wait()
					}
					if err == nil {
						_, err = tx.Exec(fmt.Sprint("UPDATE accounts SET n = n + 1 WHERE id = ", 1-i))
					}
					if err != nil {
						return nil, fmt.Errorf("transfer: %w", err)
					}
					return nil, nil
				})
				assert.NoError(t, err)
			})
		}
		wg.Wait()
		assert.NotEmpty(t, tries.Doubled())
		assert.Equal(t, 4, testdb.Count(t, db, "SELECT sum(n) FROM accounts"))
	}, testdb.Servers)
}

func TestSwallowedDeadlockIsNotASuccess(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, db *sql.DB) {
		in := newInbox(t, db, inbox.Config{Dialect: d.Dialect})
		testdb.Exec(t, db, "CREATE TABLE counters (id INT PRIMARY KEY, n INT)", "INSERT INTO counters VALUES (0, 0), (1, 0)")
		var succeeded testenv.Ledger
		var holding, wg sync.WaitGroup
		holding.Add(2)
		for i := range 2 {
			wg.Go(func() {
				if _, err := in.Do(t.Context(), dedup.Call{Key: fmt.Sprint(i)}, func(_ context.Context, tx *sql.Tx) ([]byte, error) {
					err := effect(tx, fmt.Sprint(i))
					_, _ = tx.Exec(fmt.Sprint("UPDATE counters SET n = n + 1 WHERE id = ", i))
					holding.Done()
					holding.Wait()
					_, _ = tx.Exec(fmt.Sprint("UPDATE counters SET n = n + 1 WHERE id = ", 1-i))
					return nil, err
				}); err == nil {
					succeeded.Add(fmt.Sprint(i))
				}
			})
		}
		wg.Wait()
		assert.Equal(t, 1, succeeded.Keys())
		assertEffects(t, db, 1)
	}, testdb.Servers)
}

func TestStuckBatchHasOneDeadlineAndCanBeCancelled(t *testing.T) {
	d, db := testdb.Plain["PostgreSQL"].Create(t)
	for inboxLimit, callerLimit := range map[time.Duration]time.Duration{200 * time.Millisecond: time.Hour, time.Hour: 200 * time.Millisecond} {
		var calls atomic.Int32
		handle := newInbox(t, db, inbox.Config{Dialect: d.Dialect, Timeout: inboxLimit}).BatchHandler(func(ctx context.Context, _ []*message.Message, _ *sql.Tx) error {
			calls.Add(1)
			<-ctx.Done()
			return ctx.Err()
		})
		ctx, cancel := context.WithTimeout(t.Context(), callerLimit)
		var wg sync.WaitGroup
		for i := range 20 {
			wg.Go(func() { assert.Error(t, handle(message.NewMessageWithContext(ctx, fmt.Sprint(i), nil))) })
		}
		wg.Wait()
		cancel()
		assert.Less(t, calls.Load(), int32(10))
	}
}

func TestOwnErrorsArePacedAndAnOutageIsNeverAcked(t *testing.T) {
	t.Parallel()
	d, db := testdb.Plain["SQLite"].Create(t)
	var events testenv.Events
	handle := newInbox(t, db, inbox.Config{Dialect: d.Dialect, Timeout: 100 * time.Millisecond, PurgeInterval: -1, Observer: events.Observe}).Handler(nil)
	require.NoError(t, db.Close())
	for id, want := range map[string]error{"": dedup.ErrNoKey, "a": dedup.ErrUnavailable} {
		msg, start := message.NewMessage(id, nil), time.Now()
		require.ErrorIs(t, handle(msg), want)
		assert.GreaterOrEqual(t, time.Since(start), time.Second)
		assert.Equal(t, id == "", msg.Ack(), "only a hopeless one may go to an outer PoisonQueue")
	}
	assert.Equal(t, []int{1, 1}, []int{events.Count(dedup.Rejected), events.Count(dedup.Unavailable)})
}

func TestLostCommitReply(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, direct *sql.DB) {
		db, proxy := throughProxy(t, d)
		in := newInbox(t, db, inbox.Config{Dialect: d.Dialect})
		for _, stayDown := range []bool{false, true} {
			call := dedup.Call{Key: fmt.Sprint(stayDown)}
			lost := proxy.LoseReply(func(request []byte) bool {
				commit := commitRequest(request)
				proxy.Down.Store(commit && stayDown)
				return commit
			})
			db.SetMaxIdleConns(0)
			_, err := in.Do(t.Context(), call, effecting(call.Key, "ok", nil))
			<-lost
			assert.Equal(t, stayDown, err != nil, "it succeeds if it can find out")
			proxy.Down.Store(false)
			got, err := in.Do(t.Context(), call, effecting(call.Key, "again", nil))
			require.NoError(t, err)
			assert.Equal(t, dedup.Result{Data: []byte("ok"), Replayed: true}, got)
		}
		assertEffects(t, direct, 2)
	}, testdb.Servers)
}

func TestOutageHoldsTheMessage(t *testing.T) {
	d, direct := testdb.Plain["PostgreSQL"].Create(t)
	db, proxy := throughProxy(t, d)
	in := newInbox(t, db, inbox.Config{Dialect: d.Dialect})
	proxy.Down.Store(true)
	proxy.Cut()
	_, err := in.Do(t.Context(), dedup.Call{Key: "a"}, nil)
	require.ErrorIs(t, err, dedup.ErrUnavailable)
	time.AfterFunc(500*time.Millisecond, func() { proxy.Down.Store(false) })
	require.NoError(t, in.Handler(func(_ *message.Message, tx *sql.Tx) error { return effect(tx, "a") })(message.NewMessage("a", nil)))
	assertEffects(t, direct, 1)
}

func TestBehindAGuardItSharesTheKeyAndCommitsFirst(t *testing.T) {
	d, db := testdb.Plain["SQLite"].Create(t)
	handle := newInbox(t, db, inbox.Config{Dialect: d.Dialect, PurgeInterval: -1}).Handler(func(msg *message.Message, tx *sql.Tx) error {
		id, _ := dedup.IDFromContext(msg.Context())
		assert.Equal(t, dedup.ID{Namespace: "n", Scope: "orders", Key: "7"}, id)
		return effect(tx, msg.UUID)
	})
	for i := range 2 { // each Guard has a new store, as after a flush
		guard := testenv.NewGuard(t, memstore.New(memstore.Config{}), dedup.Config{Retention: 7 * 24 * time.Hour, Observer: func(_ context.Context, e dedup.Event) {
			if e.Outcome == dedup.Handled { // which comes before the completion
				assertEffects(t, db, 1)
			}
		}})
		_, err := guard.MiddlewareWith(dedup.MiddlewareConfig{Scope: "orders", Key: dedup.KeyFromJSON("order")})(
			func(msg *message.Message) ([]*message.Message, error) { return nil, handle(msg) },
		)(message.NewMessage(fmt.Sprint(i), []byte(`{"order":7}`)))
		require.NoError(t, err)
		assert.Equal(t, 1, guard.Events.Count(dedup.Handled))
	}
	assert.WithinDuration(t, time.Now().Add(7*24*time.Hour), time.UnixMilli(int64(testdb.Count(t, db, "SELECT expires_at FROM dedup_inbox"))), time.Hour)
}
