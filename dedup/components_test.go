package dedup_test

import (
	"context"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/components/cqrs"
	"github.com/ThreeDotsLabs/watermill/components/delay"
	"github.com/ThreeDotsLabs/watermill/components/fanin"
	"github.com/ThreeDotsLabs/watermill/components/forwarder"
	"github.com/ThreeDotsLabs/watermill/components/requeuer"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/dedup"
)

// failingFirst is a handler that fails the given number of times for each
// message, and then takes effect.
func (r *rig) failingFirst(times int) message.NoPublishHandlerFunc {
	return func(msg *message.Message) error {
		if r.tries.Add(msg.UUID) <= times {
			return errBoom
		}
		r.ledger.Add(msg.UUID)
		return nil
	}
}

// addRequeuer adds a Requeuer that moves messages from "failed" to "orders", and
// returns the poison queue that feeds it.
func addRequeuer(t *testing.T, router *message.Router, sub message.Subscriber, pub message.Publisher) message.HandlerMiddleware {
	_, err := requeuer.NewRequeuer(requeuer.Config{
		Router: router, Subscriber: sub, SubscribeTopic: "failed", Publisher: pub, Delay: time.Second,
		GeneratePublishTopic: func(requeuer.GeneratePublishTopicParams) (string, error) { return "orders", nil },
	}, watermill.NopLogger{})
	require.NoError(t, err)
	poison, err := middleware.PoisonQueue(pub, "failed")
	require.NoError(t, err)
	return poison
}

func TestRequeuerPassesAMessageEachTimeItFails(t *testing.T) {
	for name, config := range map[string]dedup.MiddlewareConfig{
		"defaults": {}, "one scope": {Scope: "orders"}, "own key": {Key: dedup.KeyFromPayload},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
				router, bus, start := newRouter(t)
				router.AddMiddleware(r.MiddlewareWith(config))
				router.AddConsumerHandler("charge", "orders", bus, r.failingFirst(4)).AddMiddleware(addRequeuer(t, router, bus, bus))
				start()
				require.NoError(t, bus.Publish("orders", newMessage("a")))
				time.Sleep(time.Minute)
				require.Equal(t, 1, r.ledger.Count("a"))
				require.NoError(t, bus.Publish("orders", newMessage("a")))
				time.Sleep(time.Minute)
				assert.Equal(t, 1, r.ledger.Count("a"))
			})
		})
	}
}

func TestRequeuerPassesAFreshCopyEachTime(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		router, bus, start := newRouter(t)
		router.AddMiddleware(r.Middleware)
		addRequeuer(t, router, bus, publisherFunc(func(msg *message.Message) { r.ledger.Add(msg.UUID) }))
		start()
		require.NoError(t, bus.Publish("failed", newMessage("a"), newMessage("a")))
		time.Sleep(time.Minute)
		assert.Equal(t, 2, r.ledger.Count("a"))
	})
}

func TestRequeuerIgnoresARecordInItsScope(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		require.NoError(t, doErr(r.Do(t.Context(), dedup.Call{Scope: "requeuer", Key: "a"}, returning(""))))
		router, bus, start := newRouter(t)
		router.AddMiddleware(r.Middleware)
		router.AddConsumerHandler("charge", "orders", bus, r.failingFirst(2)).AddMiddleware(addRequeuer(t, router, bus, bus))
		start()
		require.NoError(t, bus.Publish("orders", newMessage("a")))
		time.Sleep(time.Minute)
		assert.Equal(t, 1, r.ledger.Count("a"))
	})
}

func TestRequeueRunsOnlyTheHandlerThatFailed(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		router, bus, start := newRouter(t)
		router.AddMiddleware(r.Middleware)
		router.AddConsumerHandler("charge", "orders", bus, r.failingFirst(3)).AddMiddleware(addRequeuer(t, router, bus, bus))
		router.AddConsumerHandler("ship", "orders", bus, func(*message.Message) error {
			r.ledger.Add("shipped")
			return nil
		})
		start()
		require.NoError(t, bus.Publish("orders", newMessage("a")))
		time.Sleep(time.Minute)
		assert.Equal(t, map[string]int{"a": 1, "shipped": 1}, r.ledger.Counts())
	})
}

func TestOwnHandlerNamedRequeuerKeepsItsDedup(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		router, bus, start := newRouter(t)
		router.AddMiddleware(r.Middleware)
		router.AddConsumerHandler("requeuer", "orders", bus, r.failingFirst(0))
		start()
		require.NoError(t, bus.Publish("orders", newMessage("a"), newMessage("a")))
		time.Sleep(time.Minute)
		assert.Equal(t, 1, r.ledger.Count("a"))
	})
}

func TestRequeuesThroughTheForwarder(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		router, bus, start := newRouter(t)
		router.AddMiddleware(r.Middleware)
		_, err := forwarder.NewForwarder(bus, bus, watermill.NopLogger{}, forwarder.Config{Router: router})
		require.NoError(t, err)
		outbox := forwarder.NewPublisher(bus, forwarder.PublisherConfig{})
		router.AddConsumerHandler("charge", "orders", bus, r.failingFirst(3)).AddMiddleware(addRequeuer(t, router, bus, outbox))
		start()
		require.NoError(t, outbox.Publish("orders", newMessage("a")))
		time.Sleep(time.Minute)
		assert.Equal(t, 1, r.ledger.Count("a"))
	})
}

func TestRequeuesThroughFanInAndFanOut(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		router, bus, start := newRouter(t)
		in, err := fanin.NewFanIn(bus, bus, fanin.Config{SourceTopics: []string{"orders", "imports"}, TargetTopic: "all"}, nil)
		require.NoError(t, err)
		out, err := gochannel.NewFanOut(bus, nil)
		require.NoError(t, err)
		out.AddSubscription("all")
		go func() { assert.NoError(t, in.Run(t.Context())) }()
		go func() { assert.NoError(t, out.Run(t.Context())) }()
		<-in.Running()
		<-out.Running()

		router.AddMiddleware(r.Middleware)
		router.AddConsumerHandler("charge", "all", out, r.failingFirst(3)).AddMiddleware(addRequeuer(t, router, bus, bus))
		router.AddConsumerHandler("ship", "all", out, func(*message.Message) error {
			r.ledger.Add("shipped")
			return nil
		})
		start()
		require.NoError(t, bus.Publish("imports", newMessage("a")))
		time.Sleep(time.Minute)
		assert.Equal(t, map[string]int{"a": 1, "shipped": 1}, r.ledger.Counts())
	})
}

func TestRequeuesIntoACQRSGroup(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		router, bus, start := newRouter(t)
		router.AddMiddleware(r.Middleware, addRequeuer(t, router, bus, bus))
		groups, err := cqrs.NewEventGroupProcessorWithConfig(router, cqrs.EventGroupProcessorConfig{
			GenerateSubscribeTopic: func(cqrs.EventGroupProcessorGenerateSubscribeTopicParams) (string, error) { return "orders", nil },
			SubscriberConstructor:  func(cqrs.EventGroupProcessorSubscriberConstructorParams) (message.Subscriber, error) { return bus, nil },
			Marshaler:              cqrs.JSONMarshaler{},
		})
		require.NoError(t, err)
		member := func(name string, failures int) cqrs.GroupEventHandler {
			return cqrs.NewGroupEventHandler(func(context.Context, *orderPlaced) error { return r.failingFirst(failures)(newMessage(name)) })
		}
		require.NoError(t, groups.AddHandlersGroup("group", member("bill", 3), member("ship", 0)))
		start()
		msg, err := cqrs.JSONMarshaler{}.Marshal(&orderPlaced{ID: "1"})
		require.NoError(t, err)
		for range 2 {
			require.NoError(t, bus.Publish("orders", msg))
			time.Sleep(time.Minute)
			assert.Equal(t, map[string]int{"bill": 1, "ship": 1}, r.ledger.Counts())
		}
	})
}

func TestKeylessMessageRunsUnguardedOnAnotherSubscriber(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		h := r.Middleware(r.effect)
		for range 90 {
			require.NoError(t, errOf(h(newMessage(""))))
			time.Sleep(time.Second)
		}
		assert.Equal(t, 90, r.ledger.Count(""))
		assert.Equal(t, 90, r.Events.Count(dedup.Unguarded))
		assert.Equal(t, 2, strings.Count(r.Log.String(), "MiddlewareConfig.Key"), "once a minute")
	})
}

func TestKeylessMessageIsRefusedUnderAHook(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		msg, _ := hooked("", dedup.Terms{})
		require.ErrorIs(t, errOf(r.Middleware(r.Middleware(r.effect))(msg)), dedup.ErrNoKey)
		assert.Zero(t, r.ledger.Keys())
	})
}

// failingOnce is a publisher whose first call fails.
type failingOnce struct {
	message.Publisher
	failed atomic.Bool
}

func (p *failingOnce) Publish(topic string, messages ...*message.Message) error {
	if !p.failed.Swap(true) {
		return errBoom
	}
	return p.Publisher.Publish(topic, messages...)
}

func TestOutputsKeepTheirDelay(t *testing.T) {
	for name, output := range map[string]func(*message.Message) *message.Message{
		"a new message": func(*message.Message) *message.Message { return newMessage("reminder") },
		"the input":     func(msg *message.Message) *message.Message { return msg },
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
				router, bus, start := newRouter(t)
				router.AddMiddleware(r.Middleware)
				due := time.Now().Add(time.Hour).UTC()
				pub, err := delay.NewPublisher(publisherFunc(func(msg *message.Message) {
					r.ledger.Add(msg.Metadata.Get(delay.DelayedUntilKey))
				}), delay.PublisherConfig{AllowNoDelay: true})
				require.NoError(t, err)
				router.AddHandler("remind", "orders", bus, "reminders", &failingOnce{Publisher: pub}, func(msg *message.Message) ([]*message.Message, error) {
					reminder := output(msg)
					reminder.SetContext(delay.WithContext(msg.Context(), delay.Until(due)))
					return []*message.Message{reminder}, nil
				})
				start()
				require.NoError(t, bus.Publish("orders", newMessage("published at the second try"), newMessage("published at once")))
				time.Sleep(time.Minute)
				assert.Equal(t, map[string]int{due.Format(time.RFC3339): 2}, r.ledger.Counts())
				assert.Equal(t, 1, r.Events.Count(dedup.Republished))
			})
		})
	}
}
