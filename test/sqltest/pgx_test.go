package sqltest

import (
	"cmp"
	"context"
	"database/sql"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/deduphttp"
	"github.com/watermilldedup/watermill-dedup/dedup/inbox"
	"github.com/watermilldedup/watermill-dedup/dedup/pgxinbox"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/internal/testenv/testdb"
)

func newPgxInbox(t *testing.T, pool *pgxpool.Pool, config pgxinbox.Config) *pgxinbox.Inbox {
	config.Namespace = "n"
	_, err := pool.Exec(t.Context(), "CREATE TABLE IF NOT EXISTS effects (name VARCHAR(100))")
	require.NoError(t, err)
	in, err := pgxinbox.New(t.Context(), pool, config)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, in.Close()) })
	return in
}

func pgxEffect(tx pgx.Tx, name string) error {
	_, err := tx.Exec(context.Background(), "INSERT INTO public.effects VALUES ($1)", fmt.Sprintf("%x", name))
	return err
}

func pgxEffecting(name string, err error) func(context.Context, pgx.Tx) ([]byte, error) {
	return func(_ context.Context, tx pgx.Tx) ([]byte, error) {
		return []byte(name), cmp.Or(pgxEffect(tx, name), err)
	}
}

// Each key goes to both forms on pgx and to the inbox on database/sql at once,
// and fails the first time after writing.
func TestBothDriversShareTheirMarkers(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, db *sql.DB) {
		in := newPgxInbox(t, d.PgxPool(t, db.Stats().MaxOpenConnections), pgxinbox.Config{TablePrefix: "both_"})
		var tries testenv.Ledger
		failOnce := func(msg *message.Message, err error) error {
			if err == nil && tries.Add(msg.UUID) == 1 {
				return errBoom
			}
			return err
		}
		handlers := []message.NoPublishHandlerFunc{
			newInbox(t, db, inbox.Config{Dialect: d.Dialect, TablePrefix: "both_"}).Handler(func(msg *message.Message, tx *sql.Tx) error {
				return failOnce(msg, effect(tx, msg.UUID))
			}),
			in.Handler(func(msg *message.Message, tx pgx.Tx) error { return failOnce(msg, pgxEffect(tx, msg.UUID)) }),
			in.BatchHandler(func(_ context.Context, all []*message.Message, tx pgx.Tx) error {
				for _, msg := range all {
					if err := failOnce(msg, pgxEffect(tx, msg.UUID)); err != nil {
						return err
					}
				}
				return nil
			}),
		}
		var wg sync.WaitGroup
		for i := range 40 * len(handlers) {
			wg.Go(func() {
				if err := handlers[i%3](message.NewMessage(fmt.Sprint("\x00\xff'", i/3), nil)); err != nil {
					assert.ErrorIs(t, err, errBoom)
				}
			})
		}
		wg.Wait()
		assertEffects(t, db, 40)
	}, postgresOnly, testdb.Pooled, map[string]testdb.Variant{
		"serializable":   testdb.Unusual["PostgreSQL serializable"],
		"one connection": testdb.Unusual["PostgreSQL one connection"],
	})
}

func TestPgxForms(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, db *sql.DB) {
		ctx, pool := t.Context(), d.PgxPool(t, 1)
		in := newPgxInbox(t, pool, pgxinbox.Config{Isolation: pgx.Serializable})

		assert.Panics(t, func() {
			_, _ = in.Do(ctx, dedup.Call{Key: "Do"}, func(_ context.Context, tx pgx.Tx) ([]byte, error) { panic(pgxEffect(tx, "Do")) })
		})
		for _, replayed := range []bool{false, true} {
			got, err := in.Do(ctx, dedup.Call{Key: "Do"}, func(ctx context.Context, tx pgx.Tx) ([]byte, error) {
				var level string
				err := tx.QueryRow(ctx, "SELECT current_setting('transaction_isolation'), set_config('search_path', 'tenant', true)").Scan(&level, nil)
				return []byte(level), cmp.Or(err, pgxEffect(tx, "Do"))
			})
			require.NoError(t, err)
			assert.Equal(t, dedup.Result{Data: []byte("serializable"), Replayed: replayed}, got)
		}
		status, err := in.Inspect(ctx, "", "Do")
		require.NoError(t, err)
		assert.Equal(t, "serializable", string(status.Result))
		found, err := in.Forget(ctx, "", "Do")
		require.NoError(t, err)
		assert.True(t, found)

		tx, err := pool.Begin(ctx)
		require.NoError(t, err)
		handle := in.HandlerTx(txOf, func(msg *message.Message, tx pgx.Tx) error { return pgxEffect(tx, msg.UUID) })
		for _, failure := range []error{errBoom, nil, nil} {
			_, err := in.DoTx(ctx, tx, dedup.Call{Key: "DoTx"}, pgxEffecting("DoTx", failure))
			assert.ErrorIs(t, err, failure)
			assert.NoError(t, handle(lend(ctx, tx, "HandlerTx")))
		}
		require.NoError(t, tx.Commit(ctx))
		_, err = in.DoTx(ctx, tx, dedup.Call{Key: "late"}, nil)
		require.ErrorContains(t, err, "already ended")

		config := deduphttp.Config{Caller: func(*http.Request) string { return "ann" }}
		server, err := deduphttp.NewTxOf(in, config, func(w http.ResponseWriter, _ *http.Request, tx pgx.Tx) error {
			w.WriteHeader(http.StatusCreated)
			return pgxEffect(tx, "HTTP")
		})
		require.NoError(t, err)
		for range 2 {
			response, request := httptest.NewRecorder(), httptest.NewRequest(http.MethodPost, "/orders", nil)
			request.Header.Set("Idempotency-Key", "k")
			server.ServeHTTP(response, request)
			assert.Equal(t, http.StatusCreated, response.Code)
		}
		assertEffects(t, db, 4)
	}, postgresOnly, testdb.Pooled)
}

// A connection's pgx.Tx serves many transactions, which no handler may notice.
func TestPgxTransactionEndsWithItsHandler(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, db *sql.DB) {
		in := newPgxInbox(t, d.PgxPool(t, 1), pgxinbox.Config{})
		var leaked []pgx.Tx
		for i := range 6 {
			_, err := in.Do(t.Context(), dedup.Call{Key: fmt.Sprint(i)}, func(ctx context.Context, tx pgx.Tx) ([]byte, error) {
				for _, old := range leaked {
					assert.ErrorIs(t, pgxEffect(old, "leaked"), pgx.ErrTxClosed)
					assert.ErrorIs(t, old.Rollback(ctx), pgx.ErrTxClosed)
				}
				leaked = append(leaked, tx)
				if i == 2 {
					assert.ErrorIs(t, pgx.BeginFunc(ctx, tx, func(nested pgx.Tx) error { return cmp.Or(pgxEffect(nested, "undone"), errBoom) }), errBoom)
					nested, err := tx.Begin(ctx)
					require.NoError(t, err)
					leaked = append(leaked, nested)
				}
				return nil, pgxEffect(tx, fmt.Sprint(i))
			})
			require.NoError(t, err)
		}
		assertEffects(t, db, 6)

		_, err := in.Do(t.Context(), dedup.Call{Key: "swallowed"}, func(ctx context.Context, tx pgx.Tx) ([]byte, error) {
			_, _ = tx.Exec(ctx, "SELECT 1/0")
			return nil, nil
		})
		require.ErrorIs(t, err, pgx.ErrTxCommitRollback)
	}, postgresOnly)
}

func TestPgxTimeoutFreesTheKeyOfAHandlerThatIgnoresIt(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, db *sql.DB) {
		pool, call := d.PgxPool(t, 2), dedup.Call{Key: "a"}
		patient := newPgxInbox(t, pool, pgxinbox.Config{Timeout: 30 * time.Second})
		_, err := newPgxInbox(t, pool, pgxinbox.Config{Timeout: time.Second}).Do(t.Context(), call, func(_ context.Context, tx pgx.Tx) ([]byte, error) {
			assert.NoError(t, pgxEffect(tx, "a"))
			_, err := patient.Do(t.Context(), call, pgxEffecting("a", nil))
			assert.NoError(t, err)
			return nil, nil
		})
		require.Error(t, err)
		assertEffects(t, db, 1)
	}, postgresOnly)
}

func TestPgxSurvivesFailovers(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, direct *sql.DB) {
		d, vanish, old := behindEndpoint(t, d)
		pool := d.PgxPool(t, 1)
		defer old.Cut()
		in := newPgxInbox(t, pool, pgxinbox.Config{Timeout: 30 * time.Second, PurgeInterval: -1})
		handle := in.Handler(func(msg *message.Message, tx pgx.Tx) error { return pgxEffect(tx, msg.UUID) })

		_, err := pool.Exec(t.Context(), "SET default_transaction_read_only = on")
		require.NoError(t, err)
		require.NoError(t, handle(message.NewMessage("demoted", nil)))

		lost := old.LoseReply(commitRequest)
		require.NoError(t, handle(message.NewMessage("lost reply", nil)))
		<-lost

		vanish()
		require.NoError(t, handle(message.NewMessage("vanished", nil)))
		assertEffects(t, direct, 3)
	}, postgresOnly)
}

func TestPgxMistakesAreNamed(t *testing.T) {
	t.Parallel()
	_, err := pgxinbox.New(t.Context(), nil, pgxinbox.Config{Namespace: "n"})
	require.ErrorContains(t, err, "pool is nil")
	d := testdb.PgBouncer().Create(t)
	pool := d.PgxPool(t, 1)
	_, err = pgxinbox.New(t.Context(), pool, pgxinbox.Config{Namespace: "n", Isolation: "strict"})
	require.ErrorContains(t, err, "Isolation")

	// The second client prepares what the first has left in the server's session.
	for range 8 {
		var in *pgxinbox.Inbox
		if in, err = pgxinbox.New(t.Context(), d.PgxPool(t, 1), pgxinbox.Config{Namespace: "n"}); err != nil {
			break
		}
		require.NoError(t, in.Close())
	}
	require.ErrorContains(t, err, "default_query_exec_mode=exec")
}

func TestOnlyPgxPackagesCompilePgx(t *testing.T) {
	t.Parallel()
	imports := func(packages ...string) string {
		list := exec.Command("go", append([]string{"list", "-deps"}, packages...)...)
		list.Dir = testenv.Root()
		out, err := list.Output()
		require.NoError(t, err)
		return string(out)
	}
	assert.NotContains(t, imports("./dedup/inbox", "./dedup/sqlstore", "./dedup/outbox", "./dedup/deduphttp", "./consumer", "./publisher"), "jackc")
	assert.Contains(t, imports("./dedup/pgxinbox"), "jackc")
}
