package dedup_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/components/cqrs"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

func newRouter(t *testing.T) (router *message.Router, bus *gochannel.GoChannel, start func()) {
	bus = gochannel.NewGoChannel(gochannel.Config{}, watermill.NopLogger{})
	router, err := message.NewRouter(message.RouterConfig{}, watermill.NopLogger{})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, router.Close()) })
	return router, bus, func() {
		go func() { assert.NoError(t, router.Run(context.Background())) }()
		<-router.Running()
	}
}

func permutations(names []string) (all [][]string) {
	if len(names) == 0 {
		return [][]string{nil}
	}
	for i, name := range names {
		for _, rest := range permutations(append(names[:i:i], names[i+1:]...)) {
			all = append(all, append([]string{name}, rest...))
		}
	}
	return all
}

// Each message fails in its own way twice, and is sent twice. The poison queue
// is replayed into the topic, so in the end each must take effect once.
func TestEveryOrderOfStockMiddleware(t *testing.T) {
	for _, order := range permutations([]string{"guard", "retry", "timeout", "recoverer", "poison"}) {
		t.Run(fmt.Sprint(order), func(t *testing.T) {
			simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
				router, bus, start := newRouter(t)
				poison, err := middleware.PoisonQueue(bus, "orders")
				require.NoError(t, err)
				for _, name := range order {
					router.AddMiddleware(map[string]message.HandlerMiddleware{
						"guard": r.Middleware, "poison": poison, "recoverer": middleware.Recoverer,
						"timeout": middleware.Timeout(time.Second),
						"retry":   middleware.Retry{MaxRetries: 1, InitialInterval: time.Millisecond}.Middleware,
					}[name])
				}
				var tries, outputs testenv.Ledger
				router.AddHandler("charge", "orders", bus, "paid", publisherFunc(func(msg *message.Message) { outputs.Add(msg.UUID) }),
					func(msg *message.Message) ([]*message.Message, error) {
						if tries.Add(msg.UUID) <= 2 {
							switch msg.UUID {
							case "error":
								return nil, errBoom
							case "panic":
								panic(errBoom)
							case "nack":
								msg.Nack()
								return nil, errBoom
							case "slow":
								<-msg.Context().Done()
								return nil, msg.Context().Err()
							}
						}
						r.ledger.Add(msg.UUID)
						return []*message.Message{newMessage(msg.UUID)}, nil
					})
				start()
				want := map[string]int{"fine": 1, "error": 1, "panic": 1, "nack": 1, "slow": 1}
				for id := range want {
					require.NoError(t, bus.Publish("orders", newMessage(id), newMessage(id)))
				}
				time.Sleep(time.Minute)
				assert.Equal(t, want, r.ledger.Counts())
				assert.Equal(t, want, outputs.Counts())
			})
		})
	}
}

type publisherFunc func(*message.Message)

func (f publisherFunc) Publish(_ string, messages ...*message.Message) error {
	for _, msg := range messages {
		f(msg)
	}
	return nil
}

func (publisherFunc) Close() error { return nil }

type orderPlaced struct{ ID string }

func TestCQRSProcessors(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		router, bus, start := newRouter(t)
		router.AddMiddleware(r.Middleware)
		var tries testenv.Ledger
		handler := func(name string) func(context.Context, *orderPlaced) error {
			return func(ctx context.Context, _ *orderPlaced) error {
				if tries.Add(name) == 1 {
					return errBoom
				}
				id, _ := dedup.IDFromContext(ctx)
				r.ledger.Add(id.Scope)
				return nil
			}
		}
		marshaler := cqrs.JSONMarshaler{}

		events, err := cqrs.NewEventProcessorWithConfig(router, cqrs.EventProcessorConfig{
			GenerateSubscribeTopic: func(cqrs.EventProcessorGenerateSubscribeTopicParams) (string, error) { return "orders", nil },
			SubscriberConstructor:  func(cqrs.EventProcessorSubscriberConstructorParams) (message.Subscriber, error) { return bus, nil },
			Marshaler:              marshaler,
		})
		require.NoError(t, err)
		require.NoError(t, events.AddHandlers(cqrs.NewEventHandler("bill", handler("bill")), cqrs.NewEventHandler("ship", handler("ship"))))

		groups, err := cqrs.NewEventGroupProcessorWithConfig(router, cqrs.EventGroupProcessorConfig{
			GenerateSubscribeTopic: func(cqrs.EventGroupProcessorGenerateSubscribeTopicParams) (string, error) { return "orders", nil },
			SubscriberConstructor:  func(cqrs.EventGroupProcessorSubscriberConstructorParams) (message.Subscriber, error) { return bus, nil },
			Marshaler:              marshaler,
		})
		require.NoError(t, err)
		require.NoError(t, groups.AddHandlersGroup("group", cqrs.NewGroupEventHandler(handler("group"))))

		commands, err := cqrs.NewCommandProcessorWithConfig(router, cqrs.CommandProcessorConfig{
			GenerateSubscribeTopic: func(cqrs.CommandProcessorGenerateSubscribeTopicParams) (string, error) { return "orders", nil },
			SubscriberConstructor:  func(cqrs.CommandProcessorSubscriberConstructorParams) (message.Subscriber, error) { return bus, nil },
			Marshaler:              marshaler,
		})
		require.NoError(t, err)
		require.NoError(t, commands.AddHandlers(cqrs.NewCommandHandler("command", handler("command"))))

		start()
		msg, err := marshaler.Marshal(&orderPlaced{ID: "1"})
		require.NoError(t, err)
		require.NoError(t, bus.Publish("orders", msg, msg.Copy()))
		time.Sleep(time.Minute)
		assert.Equal(t, map[string]int{"bill": 1, "ship": 1, "group": 1, "command": 1}, r.ledger.Counts())
	})
}

func TestCompetingHandlersShareAScope(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		router, bus, start := newRouter(t)
		router.AddMiddleware(r.MiddlewareWith(dedup.MiddlewareConfig{Scope: "orders"}))
		router.AddHandler("one", "orders", bus, "", bus, r.effect)
		router.AddHandler("two", "orders", bus, "", bus, r.effect)
		start()
		require.NoError(t, bus.Publish("orders", newMessage("a")))
		time.Sleep(time.Minute)
		assert.Equal(t, 1, r.ledger.Count("a"))
		assert.Equal(t, 1, r.Events.Count(dedup.Duplicate))
	})
}
