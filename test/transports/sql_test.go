package transports

import (
	"context"
	"database/sql"
	"errors"
	"strconv"
	"testing"
	"time"

	wsql "github.com/ThreeDotsLabs/watermill-sql/v4/pkg/sql"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/inbox"
	"github.com/watermilldedup/watermill-dedup/dedup/memstore"
	"github.com/watermilldedup/watermill-dedup/dedup/sqlstore"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/internal/testenv/testdb"
)

func insertEffect(ctx context.Context, id string) error {
	_, err := txOf(ctx).ExecContext(ctx, "INSERT INTO effects VALUES ($1)", id)
	return err
}

// inTransactionPublisher makes each message an effect, in the transaction in its context.
type inTransactionPublisher struct{}

func (inTransactionPublisher) Publish(_ string, messages ...*message.Message) (err error) {
	for _, msg := range messages {
		err = errors.Join(err, insertEffect(msg.Context(), msg.UUID))
	}
	return err
}

func (inTransactionPublisher) Close() error { return nil }

// ownTxKey is where a program's middleware keeps the transaction for its repositories.
type ownTxKey struct{}

// The router is stopped in the middle of a batch, which rolls back the effects of
// messages that were acked.
func TestRolledBackBatchRunsAgain(t *testing.T) {
	t.Parallel()
	for name, handler := range map[string]func(*dedup.Guard, *sql.DB) message.HandlerFunc{
		"handler": func(*dedup.Guard, *sql.DB) message.HandlerFunc {
			return func(msg *message.Message) ([]*message.Message, error) {
				return nil, insertEffect(msg.Context(), msg.UUID)
			}
		},
		"Do in a handler": func(guard *dedup.Guard, _ *sql.DB) message.HandlerFunc {
			return func(msg *message.Message) ([]*message.Message, error) {
				_, err := guard.Do(msg.Context(), dedup.Call{Key: msg.UUID}, func(ctx context.Context) ([]byte, error) {
					return nil, insertEffect(ctx, msg.UUID)
				})
				return nil, err
			}
		},
		"handed on by middleware": func(*dedup.Guard, *sql.DB) message.HandlerFunc {
			return func(msg *message.Message) ([]*message.Message, error) {
				_, err := msg.Context().Value(ownTxKey{}).(*sql.Tx).ExecContext(msg.Context(), "INSERT INTO effects VALUES ($1)", msg.UUID)
				return nil, err
			}
		},
		"inbox with a transaction of its own": func(_ *dedup.Guard, db *sql.DB) message.HandlerFunc {
			in, err := inbox.New(t.Context(), db, inbox.Config{Namespace: "billing", Dialect: sqlstore.Postgres})
			require.NoError(t, err)
			closeAtEnd(t, in)
			handler := in.Handler(func(msg *message.Message, _ *sql.Tx) error { return insertEffect(msg.Context(), msg.UUID) })
			return func(msg *message.Message) ([]*message.Message, error) { return nil, handler(msg) }
		},
		"publisher of outputs": func(*dedup.Guard, *sql.DB) message.HandlerFunc {
			return func(msg *message.Message) ([]*message.Message, error) {
				return []*message.Message{message.NewMessageWithContext(msg.Context(), msg.UUID, nil)}, nil
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			const orders, stopAt = 80, "37"
			topic := NewTopic(t, SQL, testenv.Name(t), time.Minute)
			db := openPostgres(t, topic.Addr)
			testdb.Exec(t, db, "CREATE TABLE effects (id text)")
			var messages []*message.Message
			for i := range orders {
				messages = append(messages, message.NewMessage(strconv.Itoa(i), []byte("{}")))
			}
			topic.Publish(t, messages...)

			guard := testenv.NewGuard(t, memstore.New(memstore.Config{}), dedup.Config{})
			var arrivals testenv.Ledger
			start := func() (stop func() error) {
				router := testenv.NewRouter(t)
				router.AddMiddleware(func(h message.HandlerFunc) message.HandlerFunc {
					return func(msg *message.Message) ([]*message.Message, error) {
						if arrivals.Add(msg.UUID) == 1 && msg.UUID == stopAt {
							<-msg.Context().Done()
							return nil, msg.Context().Err()
						}
						msg.SetContext(context.WithValue(msg.Context(), ownTxKey{}, txOf(msg.Context())))
						return h(msg)
					}
				}, guard.Middleware)
				router.AddHandler("charge", topic.Name, topic.Subscriber(t), "effects", inTransactionPublisher{}, handler(guard.Guard, db))
				return testenv.Start(t, router)
			}
			stop := start()
			testenv.AwaitCount(t, "the middle of the batch", 1, func() int { return arrivals.Count(stopAt) })
			require.NoError(t, stop())
			start()
			effects := func(where string) int { return testdb.Count(t, db, "SELECT count(*) FROM effects WHERE "+where) }
			testenv.AwaitCount(t, "the last order", 1, func() int { return effects("id = '79'") })
			assert.Equal(t, orders, effects("true"))
		})
	}
}

func TestDelayedRequeuerBringsAMessageBackEachTime(t *testing.T) {
	t.Parallel()
	for _, order := range []string{"guard outside", "guard inside"} {
		t.Run(order, func(t *testing.T) {
			t.Parallel()
			topic := NewTopic(t, SQL, testenv.Name(t), time.Minute)
			requeuer, err := wsql.NewPostgreSQLDelayedRequeuer(wsql.DelayedRequeuerConfig{
				DB:           wsql.BeginnerFromStdSQL(openPostgres(t, topic.Addr)),
				Publisher:    postgres{}.publisher(t, topic),
				DelayOnError: &middleware.DelayOnError{InitialInterval: time.Millisecond, MaxInterval: time.Millisecond, Multiplier: 1},
			})
			require.NoError(t, err)
			guard, router := testenv.NewGuard(t, memstore.New(memstore.Config{}), dedup.Config{}), testenv.NewRouter(t)
			if order == "guard outside" {
				router.AddMiddleware(guard.Middleware)
			}
			router.AddMiddleware(requeuer.Middleware()...)
			if order == "guard inside" {
				router.AddMiddleware(guard.Middleware)
			}
			var ledger testenv.Ledger
			router.AddConsumerHandler("charge", topic.Name, topic.Subscriber(t), func(msg *message.Message) error {
				if ledger.Add("tries") <= 2 {
					return errDeclined
				}
				ledger.Add(msg.UUID)
				return nil
			})
			go func() { _ = requeuer.Run(t.Context()) }()
			testenv.Start(t, router)

			topic.Publish(t, message.NewMessage("a", []byte("{}")))
			ledger.AwaitKeys(t, 2)
			topic.Publish(t, message.NewMessage("a", []byte("{}")))
			guard.Events.Await(t, 1, dedup.Duplicate)
			assert.Equal(t, map[string]int{"tries": 3, "a": 1}, ledger.Counts())
		})
	}
}
