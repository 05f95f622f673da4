// Package outbox shows how events that are written in an inbox's transaction
// reach RabbitMQ. watermill-sql stores them and Watermill's Forwarder relays
// them, at least once; their stable IDs let the next consumer drop the repeats.
//
// It is an example to copy, for PostgreSQL and MySQL.
package outbox

import (
	"context"
	"database/sql"
	"errors"
	"log/slog"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	wsql "github.com/ThreeDotsLabs/watermill-sql/v4/pkg/sql"
	"github.com/ThreeDotsLabs/watermill/components/forwarder"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/sqlstore"
)

const (
	topic      = "outbox"
	maxID      = 255
	maxPayload = 1 << 20
)

// Outbox is a table of events that are waiting to be published.
type Outbox struct {
	schema     wsql.SchemaAdapter
	subscriber *wsql.Subscriber
	log        watermill.LoggerAdapter
}

// New creates the outbox's tables if they are missing.
func New(db *sql.DB, dialect sqlstore.Dialect) (*Outbox, error) {
	config := wsql.SubscriberConfig{
		SchemaAdapter: wsql.DefaultPostgreSQLSchema{}, OffsetsAdapter: wsql.DefaultPostgreSQLOffsetsAdapter{},
		PollInterval: 100 * time.Millisecond,
	}
	if dialect == sqlstore.MySQL {
		config.SchemaAdapter, config.OffsetsAdapter = mysqlSchema{}, mysqlAcks{wsql.MySQLQueueOffsetsAdapter{DeleteOnAck: true}}
	}
	o := &Outbox{schema: config.SchemaAdapter, log: watermill.NewSlogLoggerWithLevelMapping(nil, map[slog.Level]slog.Level{slog.LevelInfo: slog.LevelDebug})}
	var err error
	o.subscriber, err = wsql.NewSubscriber(wsql.BeginnerFromStdSQL(db), config, o.log)
	if err != nil {
		return nil, err
	}
	return o, o.subscriber.SubscribeInitialize(topic)
}

// Add writes event, bound for queue, in tx. Events are relayed in order, so one
// whose queue is missing holds up the rest until the queue exists.
func (o *Outbox) Add(tx *sql.Tx, queue string, event *message.Message) error {
	// An ID that the publisher made up would differ each time the event is relayed.
	if event.UUID == "" || len(event.UUID) > maxID || len(event.Payload) > maxPayload {
		return dedup.Permanent(errors.New("outbox: an event needs an ID of at most 255 bytes, and may carry 1 MiB"))
	}
	table, err := wsql.NewPublisher(wsql.TxFromStdSQL(tx), wsql.PublisherConfig{SchemaAdapter: o.schema}, o.log)
	if err != nil {
		return err
	}
	return forwarder.NewPublisher(table, forwarder.PublisherConfig{ForwarderTopic: topic}).Publish(queue, event)
}

// Relay publishes committed events through to until ctx ends.
func (o *Outbox) Relay(ctx context.Context, to message.Publisher) error {
	relay, err := forwarder.NewForwarder(o.subscriber, to, o.log, forwarder.Config{ForwarderTopic: topic})
	if err != nil {
		return err
	}
	return relay.Run(ctx)
}
