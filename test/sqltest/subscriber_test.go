package sqltest

import (
	"context"
	"database/sql"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/inbox"
	"github.com/watermilldedup/watermill-dedup/dedup/sqlstore"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/internal/testenv/testdb"
)

type txKey struct{}

func txOf[T any](ctx context.Context) T {
	tx, _ := ctx.Value(txKey{}).(T)
	return tx
}

// lend returns a message that carries tx, as a subscriber would send it.
func lend[T any](ctx context.Context, tx T, id string) *message.Message {
	return message.NewMessageWithContext(context.WithValue(ctx, txKey{}, tx), id, nil)
}

func begin(t *testing.T, db *sql.DB) *sql.Tx {
	tx, err := db.Begin()
	require.NoError(t, err)
	t.Cleanup(func() { _ = tx.Rollback() })
	return tx
}

func TestSubscribersTransactionOutlivesAFailedHandler(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, db *sql.DB) {
		var events testenv.Events
		var tries testenv.Ledger
		in := newInbox(t, db, inbox.Config{Dialect: d.Dialect, Observer: events.Observe})
		handle := in.HandlerTx(txOf, func(msg *message.Message, tx *sql.Tx) error {
			if err := effect(tx, msg.UUID); err != nil || tries.Add(msg.UUID) > 1 {
				return err
			}
			switch msg.UUID {
			case "bad SQL":
				_, err := tx.Exec("SELECT 1 FROM nowhere")
				return err
			case "nack":
				msg.Nack()
			case "panic":
				panic("bad message")
			}
			return nil
		})

		tx := begin(t, db)
		require.NoError(t, handle(lend(t.Context(), tx, "rolled back")))
		require.NoError(t, tx.Rollback())
		require.ErrorIs(t, handle(lend(t.Context(), tx, "rolled back")), dedup.ErrUnavailable, "an ended transaction is not the message's fault")

		tx = begin(t, db)
		require.NoError(t, handle(lend(t.Context(), tx, "good")))
		require.ErrorContains(t, handle(lend(t.Context(), tx, "bad SQL")), "nowhere")
		require.ErrorIs(t, handle(lend(t.Context(), tx, "nack")), dedup.ErrNacked)
		assert.Panics(t, func() { _ = handle(lend(t.Context(), tx, "panic")) })
		require.NoError(t, tx.Commit())
		assertEffects(t, db, 1)

		tx = begin(t, db)
		for _, id := range []string{"rolled back", "good", "bad SQL", "nack", "panic", "nack"} {
			require.NoError(t, handle(lend(t.Context(), tx, id)))
		}
		require.NoError(t, tx.Commit())
		assertEffects(t, db, 5)
		assert.Equal(t, []int{6, 0}, []int{events.Count(dedup.Staged), events.Count(dedup.Committed)})
		require.ErrorContains(t, handle(message.NewMessage("a", nil)), "no transaction")
	}, testdb.Plain, testdb.Pooled)
}

// The subscriber stops waiting and commits, between a handler's two effects.
func TestCommitUnderARunningHandler(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, db *sql.DB) {
		in := newInbox(t, db, inbox.Config{Dialect: d.Dialect, Logger: new(testenv.Log).Logger()})
		deliver := func(ctx context.Context, id string, between func(*sql.Tx)) error {
			tx := begin(t, db)
			err := in.HandlerTx(txOf, func(_ *message.Message, tx *sql.Tx) error {
				if err := effect(tx, id+" first"); err != nil {
					return err
				}
				between(tx)
				return effect(tx, id+" second")
			})(lend(ctx, tx, id))
			_ = tx.Commit()
			return err
		}

		ackDeadline, cancel := context.WithTimeout(t.Context(), 4*time.Second)
		defer cancel()
		require.Error(t, deliver(ackDeadline, "late", func(tx *sql.Tx) {
			<-ackDeadline.Done()
			_ = tx.Commit()
		}))
		require.NoError(t, deliver(t.Context(), "late", func(*sql.Tx) {}))
		assertEffects(t, db, 2)

		require.Error(t, deliver(t.Context(), "closed", func(tx *sql.Tx) { _ = tx.Commit() }))
		require.NoError(t, deliver(t.Context(), "closed", func(*sql.Tx) {}))
		assert.Equal(t, 4, testdb.Count(t, db, "SELECT count(DISTINCT name) FROM effects"), "lost")
		if d.Dialect == sqlstore.Postgres { // Only PostgreSQL can refuse a commit that comes unannounced.
			assertEffects(t, db, 4)
		}
	}, testdb.Plain, testdb.Pooled)
}

func TestDoTxDoesNotReportACommit(t *testing.T) {
	t.Parallel()
	d, db := testdb.Plain["SQLite"].Create(t)
	var events testenv.Events
	in := newInbox(t, db, inbox.Config{Dialect: d.Dialect, Observer: events.Observe})
	_, err := in.DoTx(t.Context(), begin(t, db), dedup.Call{Key: "a"}, effecting("a", "", nil))
	require.NoError(t, err)
	assert.Equal(t, []int{1, 0}, []int{events.Count(dedup.Staged), events.Count(dedup.Committed)})
}
