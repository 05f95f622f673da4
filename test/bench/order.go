package main

import (
	"context"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"
	"golang.org/x/sync/errgroup"

	"github.com/watermilldedup/watermill-dedup/consumer"
	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

const orderHeader = "account"

// replicas is several consumers of one queue, each with connections of its own.
type replicas struct {
	all   []*consumer.Consumer
	ready chan struct{}
}

func (r replicas) Ready() <-chan struct{} { return r.ready }

func (r replicas) Run(ctx context.Context) error {
	group, ctx := errgroup.WithContext(ctx)
	for _, c := range r.all {
		group.Go(func() error { return c.Run(ctx) })
		select {
		case <-c.Ready():
		case <-ctx.Done():
		}
	}
	close(r.ready)
	return group.Wait()
}

func orderedConsumers(guard *dedup.Guard, count int, settings consumer.Queue) drainer {
	return func(scope *testenv.Scope, queue string, _ amqp.Table, counted message.HandlerMiddleware, h message.NoPublishHandlerFunc) testenv.Runner {
		broker().DeleteAtEnd(scope, queue, settings.Partitions)
		settings.Name = queue
		r := replicas{ready: make(chan struct{})}
		for range count {
			c := must(consumer.New(consumer.Config{URL: broker().URL(), Guard: guard, OuterMiddleware: []message.HandlerMiddleware{counted}}))
			c.HandleQueue(settings, h)
			r.all = append(r.all, c)
		}
		return r
	}
}

func (b *bench) order() {
	byAccount := consumer.Queue{OrderBy: dedup.KeyFromHeader(orderHeader)}
	besideStock := func(name string, settings consumer.Queue, ours backlog, stockCount int, floor float64) {
		b.compare(name+", "+ours.queueType+" queue", func(scope *testenv.Scope) (func() result, []side) {
			store, theirs := single.open(scope), ours
			theirs.count = stockCount
			stock := func(prefetch int) func() result { return theirs.drain(stockConsumer(store.recipes[0], 1, prefetch)) }
			return ours.drain(orderedConsumers(store.guard(scope, dedup.Config{}), 1, settings)),
				[]side{baseline("stock, one subscription, with Deduplicator", floor, stock(32), stock(256))}
		})
	}
	for _, queueType := range []string{"classic", "quorum"} {
		work := backlog{queueType: queueType, count: 6000, size: 256, keys: 1000}
		besideStock("consumer, `Ordered`", consumer.Queue{Ordered: true}, work, 6000, 0.9)
		work.count = 20_000
		besideStock("consumer, `OrderBy`, 1,000 keys", byAccount, work, 6000, 2)
		work.count = 10_000
		work.work = 5 * time.Millisecond
		besideStock("consumer, `OrderBy`, 1,000 keys, 5 ms handler", byAccount, work, 200, 30)
	}

	// With few handlers for each, the replicas do not compete for this machine's cores.
	b.compare("consumer, 16 `Partitions`, three replicas of 8 handlers, 20 ms handler", func(scope *testenv.Scope) (func() result, []side) {
		guard, settings := single.open(scope).guard(scope, dedup.Config{}), byAccount
		settings.Concurrency = 8
		settings.Partitions = 16
		work := backlog{queueType: "quorum", count: 8000, size: 256, keys: 1000, work: 20 * time.Millisecond}
		less := work
		less.count = 1200
		return work.drain(orderedConsumers(guard, 3, settings)), []side{baseline("one replica", 2.5, less.drain(orderedConsumers(guard, 1, settings)))}
	})
}
