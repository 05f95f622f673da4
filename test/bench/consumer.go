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
				outputs, err := h(msg)
				if err == nil {
					if n := int(handled.Add(1)); n == edge || n == l.count-edge || n == l.count {
						marks <- time.Now()
					}
				}
				return outputs, err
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

// ourRouter is our subscriber, middleware and publisher, with an output for each message.
func ourRouter(guard *dedup.Guard, concurrency, prefetch int) drainer {
	return func(scope *testenv.Scope, queue string, args amqp.Table, counted message.HandlerMiddleware, h message.NoPublishHandlerFunc) testenv.Runner {
		outputs, _ := newQueue(scope, fmt.Sprint(args["x-queue-type"]))
		subscriber := must(consumer.NewSubscriber(consumer.Config{URL: broker().URL(), Concurrency: concurrency, Prefetch: prefetch}))
		router := testenv.NewRouter(scope)
		router.AddMiddleware(counted, guard.Middleware)
		router.AddHandler(queue, queue, subscriber, outputs, must(publisher.New(publisher.Config{URL: broker().URL()})), withOutput(h))
		return router
	}
}

func withOutput(h message.NoPublishHandlerFunc) message.HandlerFunc {
	return func(msg *message.Message) ([]*message.Message, error) {
		return []*message.Message{message.NewMessage(watermill.NewUUID(), msg.Payload)}, h(msg)
	}
}

// stockConsumer is watermill-amqp behind a Deduplicator. It handles one message
// at a time for each subscription.
func stockConsumer(r recipe, subscriptions, prefetch int) drainer {
	return func(scope *testenv.Scope, queue string, args amqp.Table, counted message.HandlerMiddleware, h message.NoPublishHandlerFunc) testenv.Runner {
		subscriber, router := stockSubscriber(scope, args, prefetch), testenv.NewRouter(scope)
		router.AddMiddleware(counted, deduplicator(r))
		for i := range subscriptions {
			router.AddConsumerHandler(fmt.Sprint(i), queue, subscriber, h)
		}
		return router
	}
}

// stockRouter is stockConsumer with an output for each message, and a channel for
// each subscription on which to have it confirmed.
func stockRouter(r recipe, subscriptions, prefetch int) drainer {
	return func(scope *testenv.Scope, queue string, args amqp.Table, counted message.HandlerMiddleware, h message.NoPublishHandlerFunc) testenv.Runner {
		outputs, _ := newQueue(scope, fmt.Sprint(args["x-queue-type"]))
		subscriber, p, router := stockSubscriber(scope, args, prefetch), stockPublisher(subscriptions), testenv.NewRouter(scope)
		scope.Cleanup(func() { check(p.Close()) })
		router.AddMiddleware(counted, deduplicator(r))
		for i := range subscriptions {
			router.AddHandler(fmt.Sprint(i), queue, subscriber, outputs, sharedPublisher{p}, withOutput(h))
		}
		return router
	}
}

// sharedPublisher stays open when one of a router's handlers ends before the others.
type sharedPublisher struct{ message.Publisher }

func (sharedPublisher) Close() error { return nil }

func stockSubscriber(scope *testenv.Scope, args amqp.Table, prefetch int) message.Subscriber {
	config := wamqp.NewDurableQueueConfig(broker().URL())
	config.Queue.Arguments, config.Consume.Qos.PrefetchCount = args, prefetch
	if args["x-queue-type"] == "quorum" {
		config.Marshaler = consumer.Marshaler{} // its own fails on every delivery from RabbitMQ 3's
	}
	subscriber := must(wamqp.NewSubscriber(config, watermill.NopLogger{}))
	scope.Cleanup(func() { _ = subscriber.Close() })
	return subscriber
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

const bestStock = "stock, best tuning, with Deduplicator"

// short reports whether the usual prefetches would take much of the backlog at once.
func (l backlog) short() bool { return l.count < 5*tunedPrefetch }

// stockTunings returns a run for each setting that may suit stock best, the likeliest first.
func (l backlog) stockTunings(store backend, stock func(r recipe, subscriptions, prefetch int) drainer) []func() result {
	r := store.recipes[min(1, len(store.recipes)-1)] // with a connection for each subscription
	if l.short() {
		return []func() result{l.drain(stock(r, 16, 4)), l.drain(stock(r, 4, 4))}
	}
	return []func() result{l.drain(stock(r, 64, 16)), l.drain(stock(r, 16, 64)), l.drain(stock(r, 64, 64))}
}

func (b *bench) consumer() {
	measure := func(k kind, l backlog, floor, bareFloor float64) {
		name := fmt.Sprintf("consumer, %s, %s queue, %s", k.name, l.queueType, bytesName(l.size))
		if l.duplicates > 0 {
			name += fmt.Sprintf(", %d%% duplicates", l.duplicates)
		}
		b.compare(name, func(scope *testenv.Scope) (func() result, []side) {
			store := k.open(scope)
			concurrency, prefetch := tunedConcurrency, tunedPrefetch
			if l.short() {
				concurrency, prefetch = 16, 64
			}
			tunings := l.stockTunings(store, stockConsumer)
			if floor == 0 {
				tunings = tunings[:1]
			}
			sides := []side{baseline(bestStock, floor, tunings...)}
			if bareFloor > 0 {
				sides = append(sides, baseline("bare router, no dedup", bareFloor, l.drain(bareRouter(256)), l.drain(bareRouter(tunedPrefetch))))
			}
			return l.drain(ourConsumer(store.guard(scope, dedup.Config{}), concurrency, prefetch)), sides
		})
	}
	usual := backlog{queueType: "classic", count: 50_000, size: 256}
	quorum := backlog{queueType: "quorum", count: 30_000, size: 256}
	for _, l := range []backlog{usual, quorum} {
		b.compare("consumer, Redis, "+l.queueType+" queue, default settings", func(scope *testenv.Scope) (func() result, []side) {
			store := single.open(scope)
			return l.drain(ourConsumer(store.guard(scope, dedup.Config{}), 0, 0)),
				[]side{baseline(bestStock, 2.3, l.stockTunings(store, stockConsumer)...)}
		})
	}
	measure(single, usual, 2.6, 0.75)
	measure(single, quorum, 3, 0.75)
	b.compare("consume and publish an output, Redis, classic queues, 256 B", func(scope *testenv.Scope) (func() result, []side) {
		store, l := single.open(scope), backlog{queueType: "classic", count: 20_000, size: 256}
		return l.drain(ourRouter(store.guard(scope, dedup.Config{}), tunedConcurrency, tunedPrefetch)),
			[]side{baseline(bestStock+" and confirms", 2.3, l.stockTunings(store, stockRouter)...)}
	})
	measure(single, backlog{queueType: "classic", count: 30_000, size: 100, duplicates: 50}, 0, 0)
	measure(single, backlog{queueType: "classic", count: 700, size: 1_000_000}, 1, 0)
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
