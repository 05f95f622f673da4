package sqltest

import (
	"context"
	"database/sql"
	"fmt"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/inbox"
	"github.com/watermilldedup/watermill-dedup/dedup/memstore"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/internal/testenv/testdb"
)

func withoutOutputs(h message.NoPublishHandlerFunc) message.HandlerFunc {
	return func(msg *message.Message) ([]*message.Message, error) { return nil, h(msg) }
}

// Timeout leaves an ended context on the message, which Retry hands in again.
func TestFailureBehindRetryAndTimeoutSpendsAnAttempt(t *testing.T) {
	d, db := testdb.Plain["SQLite"].Create(t)
	in := newInbox(t, db, inbox.Config{Dialect: d.Dialect})
	guard := testenv.NewGuard(t, memstore.New(memstore.Config{}), dedup.Config{})
	for name, handler := range map[string]message.NoPublishHandlerFunc{
		"Handler":      in.Handler(func(*message.Message, *sql.Tx) error { return errBoom }),
		"BatchHandler": in.BatchHandler(func(context.Context, []*message.Message, *sql.Tx) error { return errBoom }),
		"Do": func(msg *message.Message) error {
			_, err := in.Do(msg.Context(), dedup.Call{Key: "a"}, effecting("a", "", errBoom))
			return err
		},
		"DoTx after its transaction": func(*message.Message) error {
			tx, err := db.Begin()
			require.NoError(t, err)
			require.NoError(t, tx.Rollback())
			_, err = in.DoTx(t.Context(), tx, dedup.Call{Key: "a"}, nil)
			return err
		},
	} {
		msg := message.NewMessage("a", nil)
		_, err := guard.Middleware(middleware.Retry{MaxRetries: 2}.Middleware(middleware.Timeout(time.Minute)(withoutOutputs(handler))))(msg)
		assert.Equal(t, dedup.VerdictRetry, dedup.VerdictOf(err).Kind, "%s: %v", name, err)
		assert.True(t, msg.Ack(), "%s nacked it as blameless", name)
	}
}

func TestInboxComparesPayloadsIfItsGuardDoes(t *testing.T) {
	d, db := testdb.Plain["SQLite"].Create(t)
	in := newInbox(t, db, inbox.Config{Dialect: d.Dialect})
	handle := func(in *inbox.Inbox, id, payload string) error { // Each Guard has a new store, as after a flush.
		guard := testenv.NewGuard(t, memstore.New(memstore.Config{}), dedup.Config{})
		handler := in.Handler(func(msg *message.Message, tx *sql.Tx) error { return effect(tx, msg.UUID) })
		_, err := guard.MiddlewareWith(dedup.MiddlewareConfig{ComparePayload: true})(withoutOutputs(handler))(message.NewMessage(id, []byte(payload)))
		return err
	}
	require.NoError(t, handle(in, "a", "first"))
	require.NoError(t, handle(in, "a", "first"))
	require.ErrorIs(t, handle(in, "a", "second"), dedup.ErrConflict)

	byOrder := in.With(dedup.MiddlewareConfig{Key: dedup.KeyFromJSON("order")})
	require.NoError(t, handle(byOrder, "b", `{"order":7,"sent":1}`))
	require.NoError(t, handle(byOrder, "c", `{"order":7,"sent":2}`), "the Guard's comparison is for the Guard's key")
	assertEffects(t, db, 2)
}

func TestInspectAndForgetAMarker(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, db *sql.DB) {
		in, call := newInbox(t, db, inbox.Config{Dialect: d.Dialect}), dedup.Call{Scope: "s", Key: "a"}
		for _, name := range []string{"first", "second"} {
			status, err := in.Inspect(t.Context(), "s", "a")
			require.NoError(t, err)
			assert.Equal(t, dedup.Absent, status.State)

			_, err = in.Do(t.Context(), call, effecting(name, name, nil))
			require.NoError(t, err)
			status, err = in.Inspect(t.Context(), "s", "a")
			require.NoError(t, err)
			assert.Equal(t, dedup.Done, status.State)
			assert.Equal(t, name, string(status.Result))
			assert.InDelta(t, 24, status.TTL.Hours(), 0.1)

			for _, want := range []bool{true, false} {
				found, err := in.Forget(t.Context(), "s", "a")
				require.NoError(t, err)
				assert.Equal(t, want, found)
			}
		}
		assertEffects(t, db, 2)
	}, testdb.Plain)
}

type brokenError struct{ text string }

func (e *brokenError) Error() string    { return e.text }
func (e *brokenError) SQLState() string { return e.text }

func TestTypedNilErrorFailsItsMessageOnly(t *testing.T) {
	d, db := testdb.Plain["SQLite"].Create(t)
	in := newInbox(t, db, inbox.Config{Dialect: d.Dialect, Observer: func(context.Context, dedup.Event) { panic("the observer") }, Logger: new(testenv.Log).Logger()})
	var broken *brokenError
	for _, handler := range []message.NoPublishHandlerFunc{
		in.Handler(func(*message.Message, *sql.Tx) error { return broken }),
		in.BatchHandler(func(context.Context, []*message.Message, *sql.Tx) error { return broken }),
		in.BatchHandler(func(context.Context, []*message.Message, *sql.Tx) error { return fmt.Errorf("insert: %w", broken) }),
	} {
		require.ErrorContains(t, handler(message.NewMessage("a", nil)), "nil")
	}
}
