package main

import (
	"context"
	"database/sql"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	wamqp "github.com/ThreeDotsLabs/watermill-amqp/v2/pkg/amqp"
	wsql "github.com/ThreeDotsLabs/watermill-sql/v4/pkg/sql"
	"github.com/ThreeDotsLabs/watermill/components/forwarder"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/watermilldedup/watermill-dedup/dedup/outbox"
	"github.com/watermilldedup/watermill-dedup/dedup/sqlstore"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/internal/testenv/testdb"
	"github.com/watermilldedup/watermill-dedup/publisher"
)

// relayKit is an empty outbox of either kind.
type relayKit struct {
	writer func(*sql.Tx) message.Publisher
	relay  func(context.Context, message.Publisher) error
}

func (b *bench) outbox() {
	for _, v := range []struct {
		name  string
		floor float64
	}{{"PostgreSQL", 10}, {"MariaDB", 0}} {
		b.compare("outbox, relay a backlog to RabbitMQ, "+v.name, func(scope *testenv.Scope) (func() result, []side) {
			server := testdb.Plain[v.name].Server()
			ours := must(publisher.New(publisher.Config{URL: broker().URL()}))
			// Without confirms, the Forwarder would lose events.
			config := wamqp.NewDurableQueueConfig(broker().URL())
			config.Publish.ConfirmDelivery, config.Publish.ChannelPoolSize = true, 1
			stock := must(wamqp.NewPublisher(config, watermill.NopLogger{}))
			scope.Cleanup(func() { check(ours.Close()) })
			scope.Cleanup(func() { check(stock.Close()) })

			var tunings []func() result
			for _, batch := range []int{100, 1000} {
				for _, tables := range forwarderTables(server.Dialect, batch) {
					for _, to := range []message.Publisher{stock, ours} {
						tunings = append(tunings, relayBacklog(server, 2000, to, forwarderKit(tables)))
					}
				}
			}
			return relayBacklog(server, 40_000, ours, outboxKit), []side{baseline("watermill-sql with the Forwarder", v.floor, tunings...)}
		})
	}
}

func outboxKit(db *sql.DB, dialect sqlstore.Dialect) relayKit {
	box := must(outbox.New(ctx, db, outbox.Config{Dialect: dialect}))
	return relayKit{writer: func(tx *sql.Tx) message.Publisher { return box.Publisher(ctx, tx) }, relay: box.Relay}
}

// forwarderTables returns watermill-sql's two designs: a log with offsets, and a queue.
func forwarderTables(dialect sqlstore.Dialect, batch int) []wsql.SubscriberConfig {
	if dialect == sqlstore.Postgres {
		return []wsql.SubscriberConfig{
			{SchemaAdapter: wsql.DefaultPostgreSQLSchema{SubscribeBatchSize: batch}, OffsetsAdapter: wsql.DefaultPostgreSQLOffsetsAdapter{}},
			{SchemaAdapter: wsql.PostgreSQLQueueSchema{SubscribeBatchSize: batch}, OffsetsAdapter: wsql.PostgreSQLQueueOffsetsAdapter{DeleteOnAck: true}},
		}
	}
	return []wsql.SubscriberConfig{
		{SchemaAdapter: wsql.DefaultMySQLSchema{SubscribeBatchSize: batch}, OffsetsAdapter: wsql.DefaultMySQLOffsetsAdapter{}},
		{SchemaAdapter: wsql.MySQLQueueSchema{SubscribeBatchSize: batch}, OffsetsAdapter: wsql.MySQLQueueOffsetsAdapter{DeleteOnAck: true}},
	}
}

func forwarderKit(config wsql.SubscriberConfig) func(*sql.DB, sqlstore.Dialect) relayKit {
	const topic = "outbox"
	config.PollInterval, config.AckDeadline = time.Millisecond, new(time.Duration(0))
	log := watermill.NopLogger{}
	return func(db *sql.DB, _ sqlstore.Dialect) relayKit {
		subscriber := must(wsql.NewSubscriber(wsql.BeginnerFromStdSQL(db), config, log))
		check(subscriber.SubscribeInitialize(topic))
		return relayKit{
			writer: func(tx *sql.Tx) message.Publisher {
				table := must(wsql.NewPublisher(wsql.TxFromStdSQL(tx), wsql.PublisherConfig{SchemaAdapter: config.SchemaAdapter}, log))
				return forwarder.NewPublisher(table, forwarder.PublisherConfig{ForwarderTopic: topic})
			},
			relay: func(ctx context.Context, to message.Publisher) error {
				return must(forwarder.NewForwarder(subscriber, to, log, forwarder.Config{ForwarderTopic: topic})).Run(ctx)
			},
		}
	}
}

// relayBacklog returns a run that fills a new outbox, and times its relay from the
// start until the broker has confirmed the last event.
func relayBacklog(server *testdb.Server, count int, to message.Publisher, open func(*sql.DB, sqlstore.Dialect) relayKit) func() result {
	return func() result {
		scope := &testenv.Scope{}
		defer scope.Close()
		db := server.Create(scope).Open(scope, 8)
		kit := open(db, server.Dialect)
		queue, _ := newQueue(scope, "classic")

		ids, body := newKeys(0), document(256)
		events := make([]*message.Message, count)
		for i := range events {
			events[i] = message.NewMessage(ids.next(), body)
		}
		tx := must(db.Begin())
		for some := range slices.Chunk(events, 10) {
			check(kit.writer(tx).Publish(queue, some...))
		}
		check(tx.Commit())

		running, stop := context.WithCancel(ctx)
		defer stop()
		var took time.Duration
		allocs, start := mallocs(), time.Now()
		counter := &countdown{Publisher: to, done: func() {
			took = time.Since(start)
			stop()
		}}
		counter.left.Store(int64(count))
		check(kit.relay(running, counter))
		if depth := broker().Depth(scope, queue); depth != count {
			check(fmt.Errorf("the queue has %d events, not %d", depth, count))
		}
		return result{rate: float64(count) / took.Seconds(), allocs: (mallocs() - allocs) / float64(count)}
	}
}

// countdown calls done when no event is left to publish.
type countdown struct {
	message.Publisher
	left atomic.Int64
	done func()
}

func (c *countdown) Publish(topic string, events ...*message.Message) error {
	err := c.Publisher.Publish(topic, events...)
	if err == nil && c.left.Add(-int64(len(events))) == 0 {
		c.done()
	}
	return err
}

// Close leaves the publisher open for the next run.
func (*countdown) Close() error { return nil }
