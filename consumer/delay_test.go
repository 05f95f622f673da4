package consumer_test

import (
	"database/sql"
	"fmt"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/consumer"
	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/inbox"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/internal/testenv/testdb"
)

// transports start a handler in each way that the consumer can run one.
var transports = map[string]func(*rig, consumer.Config, message.NoPublishHandlerFunc) (stop func() error){
	"Consumer": (*rig).start,
	"Subscriber with a Guard": func(r *rig, config consumer.Config, h message.NoPublishHandlerFunc) func() error {
		return r.subscribe(config, h, r.Middleware)
	},
	"Subscriber with an inbox": func(r *rig, config consumer.Config, h message.NoPublishHandlerFunc) func() error {
		return r.subscribe(config, r.inbox().Handler(func(msg *message.Message, _ *sql.Tx) error { return h(msg) }))
	},
}

func (r *rig) subscribe(config consumer.Config, handler message.NoPublishHandlerFunc, middleware ...message.HandlerMiddleware) func() error {
	config.URL, config.Logger, config.Observer = broker().URL(), r.Log.Logger(), r.Observe
	subscriber, err := consumer.NewSubscriber(config)
	require.NoError(r.t, err)
	r.t.Cleanup(func() { assert.NoError(r.t, subscriber.Close()) })
	router := testenv.NewRouter(r.t)
	router.AddMiddleware(middleware...)
	router.AddConsumerHandler(r.queue, r.queue, subscriber, handler)
	return testenv.Start(r.t, router)
}

// shortRetention is that of the Guards and inboxes in this file.
const shortRetention = 4 * time.Second

func (r *rig) inbox() *inbox.Inbox {
	d, db := testdb.Plain["SQLite"].Create(r.t)
	in, err := inbox.New(r.t.Context(), db, inbox.Config{Namespace: "n", Dialect: d.Dialect, Retention: shortRetention, Observer: r.Events.Observe})
	require.NoError(r.t, err)
	r.t.Cleanup(func() { _ = in.Close() })
	return in
}

func TestVerdicts(t *testing.T) {
	for name, start := range transports {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, dedup.Config{})
			start(r, consumer.Config{RetryDelays: []time.Duration{time.Hour, time.Hour}}, func(msg *message.Message) error {
				try := r.tries.Add(msg.UUID)
				switch {
				case msg.UUID == "permanent":
					return dedup.Permanent(errBoom)
				case msg.UUID == "nacked, then permanent":
					msg.Nack()
					time.Sleep(100 * time.Millisecond)
					return dedup.Permanent(errBoom)
				case msg.UUID == "retry after":
					assert.Equal(t, try, consumer.DeliveryOf(msg).Attempt)
					return dedup.RetryAfter(errBoom, 100*time.Millisecond)
				case try <= 5:
					assert.Equal(t, 1, consumer.DeliveryOf(msg).Attempt)
					return fmt.Errorf("wrapped: %w", dedup.Defer(errBoom, 0))
				}
				return r.effect(msg)
			})
			want := map[string]int{"permanent": 1, "nacked, then permanent": 1, "retry after": 3, "deferred": 6}
			for id := range want {
				r.send(amqp.Publishing{MessageId: id})
			}
			for _, dead := range broker().Take(t, r.queue+".dead", 3) {
				assert.Equal(t, strconv.Itoa(want[dead.MessageId]), dead.Headers["x-dedup-attempts"])
				assert.Equal(t, "boom", dead.Headers["x-dedup-reason"])
			}
			r.ledger.AwaitKeys(t, 1)
			assert.Equal(t, want, r.tries.Counts())
		})
	}
}

func TestOuterMiddlewareCannotLoseADeferral(t *testing.T) {
	r := newRig(t, dedup.Config{})
	swallow := func(h message.HandlerFunc) message.HandlerFunc {
		return func(msg *message.Message) ([]*message.Message, error) {
			assert.Equal(t, r.queue, message.HandlerNameFromCtx(msg.Context()))
			assert.Equal(t, r.queue, message.SubscribeTopicFromCtx(msg.Context()))
			_, _ = h(msg)
			return nil, nil
		}
	}
	config := consumer.Config{RetryDelays: []time.Duration{}, OuterMiddleware: []message.HandlerMiddleware{swallow, middleware.Retry{MaxRetries: 2}.Middleware}}
	stop := r.start(config, func(msg *message.Message) error {
		if r.tries.Add(msg.UUID) == 1 {
			return dedup.Defer(errBoom, 0)
		}
		return r.effect(msg)
	})
	r.send(testenv.Orders(1, 1)...)
	r.finish(stop, 1, 1)
	assert.Equal(t, 1, r.Events.Count(dedup.Deferred))
}

// The bound on lateness leaves room for a busy test machine.
func TestAnyDelayIsHonouredOnAFixedSetOfQueues(t *testing.T) {
	r := newRig(t, dedup.Config{})
	var deferredAt sync.Map
	handler := func(msg *message.Message) error {
		delay, _ := time.ParseDuration(msg.UUID)
		since, again := deferredAt.LoadOrStore(msg.UUID, time.Now())
		if !again {
			return dedup.Defer(errBoom, delay)
		}
		assert.GreaterOrEqual(t, time.Since(since.(time.Time)), delay)
		assert.Less(t, time.Since(since.(time.Time)), delay+10*time.Second)
		return r.effect(msg)
	}
	stop := r.start(consumer.Config{}, handler)
	before := r.queues()
	messages := []amqp.Publishing{{MessageId: "720h"}, {MessageId: "17m"}}
	for i := range 40 {
		messages = append(messages, amqp.Publishing{MessageId: (time.Duration(i) * 173 * time.Millisecond).String()})
	}
	r.send(messages...)
	r.ledger.AwaitKeys(t, 10)
	require.NoError(t, stop()) // The broker holds them, not the process.
	stop = r.start(consumer.Config{}, handler)
	r.finish(stop, 40, 40)
	assert.ElementsMatch(t, before, r.queues())
	assert.Equal(t, 2, broker().Depth(t, r.queue+".dedup.wait.6h0m0s", r.queue+".dedup.wait.10m0s"))
}

func TestWaitingCopyNoticesThatADuplicateDidTheWork(t *testing.T) {
	for name, start := range transports {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, dedup.Config{Retention: shortRetention})
			const delay = 3 * shortRetention
			var first sync.Map
			start(r, consumer.Config{}, func(msg *message.Message) error {
				since, again := first.LoadOrStore(msg.UUID, time.Now())
				if !again {
					return dedup.Defer(errBoom, delay)
				}
				if msg.UUID == "1" {
					assert.GreaterOrEqual(t, time.Since(since.(time.Time)), delay)
				}
				return r.effect(msg)
			})
			r.send(testenv.Orders(2, 1)...)
			r.Events.Await(t, 2, dedup.Deferred)
			r.send(testenv.Orders(1, 1)...)
			r.ledger.AwaitKeys(t, 2)
			time.Sleep(2 * time.Second)
			assert.Empty(t, r.ledger.Doubled())
			assert.Equal(t, 1, r.Events.Count(dedup.Duplicate, dedup.AlreadyCommitted))
		})
	}
}

func TestEarlyAckDoesNotEndALongWait(t *testing.T) {
	r := newRig(t, dedup.Config{Retention: 2 * time.Second})
	stop := r.start(consumer.Config{OuterMiddleware: []message.HandlerMiddleware{middleware.InstantAck}}, func(msg *message.Message) error {
		if r.tries.Add(msg.UUID) == 1 {
			return dedup.Defer(errBoom, 3*time.Second)
		}
		return r.effect(msg)
	})
	r.send(testenv.Orders(1, 1)...)
	r.finish(stop, 1, 1)
}

func TestOrderedMessageWaitsInPlaceOrIsParked(t *testing.T) {
	r := newRig(t, dedup.Config{})
	var seen []string
	stop := r.start(consumer.Config{Ordered: true, RetryDelays: []time.Duration{}}, func(msg *message.Message) error {
		seen = append(seen, msg.UUID)
		if r.tries.Add(msg.UUID) == 1 && msg.UUID != "2" {
			return dedup.Defer(errBoom, map[string]time.Duration{"0": 300 * time.Millisecond, "1": time.Hour}[msg.UUID])
		}
		return r.effect(msg)
	})
	r.send(testenv.Orders(3, 1)...)
	assert.Contains(t, broker().Take(t, r.queue+".dead", 1)[0].Headers["x-dedup-reason"], "may wait for 20m0s")
	r.finish(stop, 2, 2)
	assert.Equal(t, []string{"0", "0", "1", "2"}, seen)
}
