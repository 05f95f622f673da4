package main

import (
	"fmt"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/test/transports"
)

var transportTopics atomic.Int64

// transports drains a topic of each of Watermill's other Pub/Subs through one
// router. Only the middleware differs between the sides, and both use Redis.
func (b *bench) transports() {
	for _, transport := range []string{transports.SQL, transports.RedisStream, transports.NATS, transports.Kafka} {
		b.compare("router on "+transport+", Redis", func(scope *testenv.Scope) (func() result, []side) {
			store := single.open(scope)
			return drainTopic(transport, store.guard(scope, dedup.Config{}).Middleware),
				[]side{baseline("Deduplicator (lossy)", 0, drainTopic(transport, deduplicator(store.recipes[0])))}
		})
	}
}

// drainTopic returns a run that fills a topic, and times the middle four fifths of
// its draining.
func drainTopic(transport string, dedupe message.HandlerMiddleware) func() result {
	const count, edge = 2000, 200
	return func() result {
		scope := &testenv.Scope{}
		defer scope.Close()
		topic := transports.NewTopic(scope, transport, fmt.Sprint("bench", transportTopics.Add(1)), 30*time.Second)
		ids, messages := newKeys(0), make([]*message.Message, count)
		for i := range messages {
			messages[i] = message.NewMessage(ids.next(), []byte(`{"order": 7}`))
		}
		topic.Publish(scope, messages...)

		var handled atomic.Int64
		var from, to time.Time
		router, allocs := testenv.NewRouter(scope), mallocs()
		router.AddMiddleware(dedupe)
		router.AddConsumerHandler("orders", topic.Name, topic.Subscriber(scope), func(*message.Message) error {
			switch handled.Add(1) {
			case edge:
				from = time.Now()
			case count - edge:
				to = time.Now()
			}
			return nil
		})
		stop := testenv.Start(scope, router)
		testenv.AwaitCount(scope, "handled messages", count, func() int { return int(handled.Load()) })
		check(stop())
		return result{rate: (count - 2*edge) / to.Sub(from).Seconds(), allocs: (mallocs() - allocs) / count}
	}
}
