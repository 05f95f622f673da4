package transports

import (
	"context"
	"database/sql"
	"strings"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/inbox"
	"github.com/watermilldedup/watermill-dedup/dedup/memstore"
	"github.com/watermilldedup/watermill-dedup/dedup/sqlstore"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/internal/testenv/testdb"
)

// A marker in the inbox's own transaction would outlive a rollback of the subscriber's.
func TestInboxKeepsNoMarkerForWorkInTheSubscribersTransaction(t *testing.T) {
	t.Parallel()
	for name, form := range map[string]func(*inbox.Inbox) message.NoPublishHandlerFunc{
		"Handler": func(in *inbox.Inbox) message.NoPublishHandlerFunc {
			return in.Handler(func(msg *message.Message, _ *sql.Tx) error { return insertEffect(msg.Context(), msg.UUID) })
		},
		"BatchHandler": func(in *inbox.Inbox) message.NoPublishHandlerFunc {
			return in.BatchHandler(func(_ context.Context, all []*message.Message, _ *sql.Tx) error {
				return insertEffect(all[0].Context(), all[0].UUID)
			})
		},
		"Do": func(in *inbox.Inbox) message.NoPublishHandlerFunc {
			return func(msg *message.Message) error {
				result, err := in.Do(msg.Context(), dedup.Call{Key: msg.UUID}, func(ctx context.Context, _ *sql.Tx) ([]byte, error) {
					return []byte("result"), insertEffect(ctx, msg.UUID)
				})
				assert.Equal(t, dedup.Result{Data: []byte("result"), Unrecorded: true}, result)
				return err
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			topic := NewTopic(t, SQL, testenv.Name(t), time.Minute)
			db := openPostgres(t, topic.Addr)
			testdb.Exec(t, db, "CREATE TABLE effects (id text)")
			topic.Publish(t, message.NewMessage("a", []byte("{}")), message.NewMessage("b", []byte("{}")))
			var events testenv.Events
			var log testenv.Log
			in, err := inbox.New(t.Context(), db, inbox.Config{Namespace: "billing", Dialect: sqlstore.Postgres, Observer: events.Observe, Logger: log.Logger()})
			require.NoError(t, err)
			closeAtEnd(t, in)

			router := testenv.NewRouter(t)
			router.AddMiddleware(testenv.NewGuard(t, memstore.New(memstore.Config{}), dedup.Config{}).Middleware)
			router.AddConsumerHandler("charge", topic.Name, topic.Subscriber(t), form(in))
			testenv.Start(t, router)
			testenv.AwaitCount(t, "the effects", 2, func() int { return testdb.Count(t, db, "SELECT count(*) FROM effects") })

			assert.Zero(t, testdb.Count(t, db, "SELECT count(*) FROM dedup_inbox"))
			assert.Equal(t, []int{2, 0}, []int{events.Count(dedup.Unguarded), events.Count(dedup.Committed)})
			assert.Equal(t, 1, strings.Count(log.String(), "HandlerTx"))
		})
	}
}
