package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	wamqp "github.com/ThreeDotsLabs/watermill-amqp/v2/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/prometheus/client_golang/prometheus"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/watermilldedup/watermill-dedup/consumer"
	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/dedupprom"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/publisher"
)

// The tuned consumer.
const tunedConcurrency, tunedPrefetch = 256, 1024

var (
	broker = testenv.Shared(testenv.StartRabbitMQ)
	queues atomic.Int64
)

// newQueue declares a durable queue of a type, and returns what deletes it.
func newQueue(scope *testenv.Scope, queueType string) (name string, args amqp.Table) {
	name, args = fmt.Sprint("bench", queues.Add(1)), amqp.Table{"x-queue-type": queueType}
	broker().Declare(scope, name, args)
	ch := broker().Channel(scope)
	scope.Cleanup(func() { must(ch.QueueDelete(name, false, false, false)) })
	return name, args
}

// backlog is a queue's worth of work.
type backlog struct {
	queueType        string
	count            int
	size, duplicates int
	work             time.Duration
	keys             int // to order by, if any
}

// drainer starts consuming a queue. It calls counted around every delivery.
type drainer func(scope *testenv.Scope, queue string, args amqp.Table, counted message.HandlerMiddleware, h message.NoPublishHandlerFunc) testenv.Runner

// drain returns a run that fills a queue, and times the middle four fifths of
// its draining, where the prefetch is neither filling nor emptying.
func (l backlog) drain(start drainer) func() result {
	return func() result {
		scope := &testenv.Scope{}
		defer scope.Close()
		queue, args := newQueue(scope, l.queueType)
		p, ids, body := must(publisher.New(publisher.Config{URL: broker().URL()})), newKeys(l.duplicates), document(l.size)
		messages := make([]*message.Message, l.count)
		for i := range messages {
			messages[i] = message.NewMessage(ids.next(), body)
			if l.keys > 0 {
				messages[i].Metadata.Set(orderHeader, strconv.Itoa(rand.N(l.keys)))
			}
		}
		check(errors.Join(p.Publish(queue, messages...), p.Close()))

		var handled atomic.Int64
		edge, marks, allocs := l.count/10, make(chan time.Time, 3), mallocs()
		testenv.Start(scope, start(scope, queue, args, func(h message.HandlerFunc) message.HandlerFunc {
			return func(msg *message.Message) ([]*message.Message, error) {
				_, err := h(msg)
				if err == nil {
					if n := int(handled.Add(1)); n == edge || n == l.count-edge || n == l.count {
						marks <- time.Now()
					}
				}
				return nil, err
			}
		}, func(*message.Message) error {
			time.Sleep(l.work)
			return nil
		}))
		var times [3]time.Time
		for i := range times {
			select {
			case times[i] = <-marks:
			case <-time.After(2 * time.Minute):
				check(errors.New("a queue was not drained"))
			}
		}
		return result{rate: float64(l.count-2*edge) / times[1].Sub(times[0]).Seconds(), allocs: (mallocs() - allocs) / float64(l.count)}
	}
}

func ourConsumer(guard *dedup.Guard, concurrency, prefetch int) drainer {
	return func(_ *testenv.Scope, queue string, _ amqp.Table, counted message.HandlerMiddleware, h message.NoPublishHandlerFunc) testenv.Runner {
		c := must(consumer.New(consumer.Config{
			URL: broker().URL(), Guard: guard, Concurrency: concurrency, Prefetch: prefetch, PrefetchBytes: prefetch << 20,
			OuterMiddleware: []message.HandlerMiddleware{counted},
		}))
		c.Handle(queue, h)
		return c
	}
}

// stockConsumer is watermill-amqp behind a Deduplicator. It handles one message
// at a time for each subscription.
func stockConsumer(r recipe, subscriptions, prefetch int) drainer {
	return func(scope *testenv.Scope, queue string, args amqp.Table, counted message.HandlerMiddleware, h message.NoPublishHandlerFunc) testenv.Runner {
		config := wamqp.NewDurableQueueConfig(broker().URL())
		config.Queue.Arguments, config.Consume.Qos.PrefetchCount = args, prefetch
		if args["x-queue-type"] == "quorum" {
			config.Marshaler = consumer.Marshaler{} // its own fails on every delivery from RabbitMQ 3's
		}
		subscriber, router := must(wamqp.NewSubscriber(config, watermill.NopLogger{})), testenv.NewRouter(scope)
		scope.Cleanup(func() { _ = subscriber.Close() })
		router.AddMiddleware(counted, deduplicator(r))
		for i := range subscriptions {
			router.AddConsumerHandler(fmt.Sprint(i), queue, subscriber, h)
		}
		return router
	}
}

// bareRouter is the least that a router can do: one subscription, a multiple-ack
// for every eighth of the prefetch, and no dedup, retries or reconnects.
func bareRouter(prefetch int) drainer {
	return func(scope *testenv.Scope, queue string, _ amqp.Table, counted message.HandlerMiddleware, h message.NoPublishHandlerFunc) testenv.Runner {
		ch, router := broker().Channel(scope), testenv.NewRouter(scope)
		check(ch.Qos(prefetch, 0, false))
		router.AddMiddleware(counted)
		router.AddConsumerHandler(queue, queue, bareSubscriber{ch, prefetch}, h)
		return router
	}
}

type bareSubscriber struct {
	ch       *amqp.Channel
	prefetch int
}

func (s bareSubscriber) Close() error { return nil }

func (s bareSubscriber) Subscribe(ctx context.Context, queue string) (<-chan *message.Message, error) {
	deliveries, err := s.ch.ConsumeWithContext(ctx, queue, "", false, false, false, false, nil)
	out, pending := make(chan *message.Message), make(chan *message.Message, s.prefetch)
	go func() {
		defer close(out)
		defer close(pending)
		for d := range deliveries {
			msg := must(consumer.Marshaler{}.Unmarshal(d))
			pending <- msg
			out <- msg
		}
	}()
	go func() {
		tag := uint64(0)
		for msg := range pending {
			<-msg.Acked()
			tag++
			if tag%uint64(s.prefetch/8) == 0 {
				_ = s.ch.Ack(tag, true)
			}
		}
	}()
	return out, err
}

func (b *bench) consumer() {
	measure := func(k kind, l backlog, floor, bareFloor float64) {
		name := fmt.Sprintf("consumer, %s, %s queue, %s", k.name, l.queueType, bytesName(l.size))
		if l.duplicates > 0 {
			name += fmt.Sprintf(", %d%% duplicates", l.duplicates)
		}
		b.compare(name, func(scope *testenv.Scope) (func() result, []side) {
			store := k.open(scope)
			r := store.recipes[min(1, len(store.recipes)-1)] // with a connection for each subscription
			tunings := []func() result{l.drain(stockConsumer(r, 64, 16))}
			concurrency, prefetch := tunedConcurrency, tunedPrefetch
			if l.count < 5*prefetch {
				concurrency, prefetch, tunings[0] = 16, 64, l.drain(stockConsumer(r, 16, 4))
			}
			if floor > 0 {
				tunings = append(tunings, l.drain(stockConsumer(r, 16, 64)), l.drain(stockConsumer(r, 64, 64)))
			}
			sides := []side{baseline("stock, best tuning, with Deduplicator", floor, tunings...)}
			if bareFloor > 0 {
				sides = append(sides, baseline("bare router, no dedup", bareFloor, l.drain(bareRouter(256)), l.drain(bareRouter(tunedPrefetch))))
			}
			return l.drain(ourConsumer(store.guard(scope, dedup.Config{}), concurrency, prefetch)), sides
		})
	}
	usual := backlog{queueType: "classic", count: 50_000, size: 256}
	measure(single, usual, 2, 0.75)
	measure(single, backlog{queueType: "quorum", count: 30_000, size: 256}, 2, 0.75)
	measure(single, backlog{queueType: "classic", count: 30_000, size: 100, duplicates: 50}, 0, 0)
	measure(single, backlog{queueType: "classic", count: 700, size: 1_000_000}, 0, 0)
	for _, store := range others {
		measure(store, backlog{queueType: "classic", count: 10_000, size: 256}, 0, 0)
	}

	b.compare("consumer, Redis, 5 ms handler, default settings", func(scope *testenv.Scope) (func() result, []side) {
		store, many := single.open(scope), backlog{queueType: "classic", count: 10_000, size: 256, work: 5 * time.Millisecond}
		few := many
		few.count = 200
		return many.drain(ourConsumer(store.guard(scope, dedup.Config{}), 0, 0)),
			[]side{baseline("stock, default settings, with Deduplicator", 30, few.drain(stockConsumer(store.recipes[0], 1, 1)))}
	})

	// The difference is smaller than the noise of one run.
	defer func(rounds int) { b.rounds = rounds }(b.rounds)
	b.rounds *= 3
	b.compare("consumer, Redis, with metrics", func(scope *testenv.Scope) (func() result, []side) {
		store := single.open(scope)
		with := store.guard(scope, dedup.Config{Observer: must(dedupprom.New(prometheus.NewRegistry()))})
		return usual.drain(ourConsumer(with, tunedConcurrency, tunedPrefetch)),
			[]side{baseline("ours without", 0.95, usual.drain(ourConsumer(store.guard(scope, dedup.Config{}), tunedConcurrency, tunedPrefetch)))}
	})
}
