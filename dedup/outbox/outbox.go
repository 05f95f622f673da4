// Package outbox publishes events if, and only if, a transaction commits.
// [Outbox.Add] writes them to a table in that transaction, and [Outbox.Relay]
// publishes them afterwards, at least once. A repeat has the same ID, so a Guard
// or an inbox at the other end drops it.
//
// Events of one topic leave in the order in which a transaction added them, and
// in commit order for transactions that did not overlap.
package outbox

import (
	"context"
	"database/sql"
	"log/slog"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/watermilldedup/watermill-dedup/dedup/sqlstore"
	"github.com/watermilldedup/watermill-dedup/internal/outboxdb"
	"github.com/watermilldedup/watermill-dedup/internal/relay"
	"github.com/watermilldedup/watermill-dedup/internal/sqldb"
)

// ErrInvalid means that an event is nil or past a limit. Nothing was written. No
// retry can help, so it is marked with dedup.Permanent.
var ErrInvalid = outboxdb.ErrInvalid

// Config sets up an [Outbox]. Only Dialect is required.
type Config struct {
	// Dialect is the kind of database.
	Dialect sqlstore.Dialect
	// Schema is the PostgreSQL schema or MySQL database that holds the tables. It
	// must exist. Default the one in which New finds or creates them.
	Schema string
	// TablePrefix starts the tables' names: up to 32 lower-case letters, digits
	// and underscores. Default "dedup_". A relay publishes everything in its
	// tables, so services that share a schema need a prefix each.
	TablePrefix string
	// NoCreate makes a missing table an error, for those who run [Schema]
	// through their own migrations. By default it is created.
	NoCreate bool
	// MaxEventSize is the most bytes in an event's payload and metadata. Default
	// 15 MiB, which fits the default limits of MariaDB and RabbitMQ.
	MaxEventSize int
	// MaxMetadataSize is the most bytes in an event's metadata, where each entry
	// counts six more than its name and value. Default 120 KiB, which fits the
	// headers that RabbitMQ takes by default.
	MaxMetadataSize int

	// PollInterval is how often a relay looks for new events. Default 50 ms.
	PollInterval time.Duration
	// Lease is how long a topic waits for a relay that has died or frozen, before
	// another takes it. Default 5 s; at least 500 ms.
	Lease time.Duration
	// PublishTimeout is how long a call of Publish may take before it counts as
	// failed. Keep it above the publisher's own timeout. Default 1 min.
	PublishTimeout time.Duration
	// MaxRetryDelay bounds a failing topic's pause, which starts at 100 ms and
	// doubles. Default 10 s.
	MaxRetryDelay time.Duration
	// Logger gets every failure of a relay. Default slog.Default().
	Logger *slog.Logger
}

// Outbox holds events until they are published, in the tables dedup_outbox and
// dedup_outbox_leases. It is safe for concurrent use.
type Outbox struct{ core *relay.Outbox }

// New checks the schema, creating it if need be. Any number of processes may do
// so at once. ctx covers only this call.
func New(ctx context.Context, db *sql.DB, config Config) (*Outbox, error) {
	core, err := relay.Open(ctx, db, relay.Config(config))
	if err != nil {
		return nil, err
	}
	return &Outbox{core}, nil
}

// Schema returns the SQL that creates the Outbox's tables.
func Schema(dialect sqlstore.Dialect) (string, error) { return SchemaFor(Config{Dialect: dialect}) }

// SchemaFor is [Schema] for a config's Dialect, Schema and TablePrefix.
func SchemaFor(config Config) (string, error) { return relay.Config(config).SQL() }

// Add writes events in tx, to be published on topic once tx has committed. An
// event with no UUID is given one first, and a delay in its context is moved to
// its metadata. A topic and an ID may each have 255 bytes.
//
// It returns [ErrInvalid], or the database's error, after which tx must be
// rolled back.
func (o *Outbox) Add(ctx context.Context, tx *sql.Tx, topic string, events ...*message.Message) error {
	if tx == nil {
		return relay.ErrNoTransaction
	}
	return o.core.Add(ctx, sqldb.Std(tx), topic, events)
}

// Publisher returns a publisher that calls [Outbox.Add], for an event bus or a
// decorator that takes one. It lasts as long as tx.
func (o *Outbox) Publisher(ctx context.Context, tx *sql.Tx) message.Publisher {
	return relay.PublishFunc(func(topic string, events ...*message.Message) error { return o.Add(ctx, tx, topic, events...) })
}

// Relay publishes committed events and deletes them, until ctx ends. Any number
// of processes may relay at once. publisher must be safe for concurrent use, and
// may return nil only when the events are safely stored. Relay does not close it.
//
// Failures of the publisher or the database are logged and retried for ever. When
// ctx ends, publishes in progress get two seconds, and Relay returns nil.
func (o *Outbox) Relay(ctx context.Context, publisher message.Publisher) error {
	return o.core.Relay(ctx, publisher)
}

// Backlog returns how many committed events wait, and how long ago the oldest was
// added. It reads every waiting row.
func (o *Outbox) Backlog(ctx context.Context) (events int64, age time.Duration, err error) {
	return o.core.Backlog(ctx)
}

// Close frees what New took, and leaves the database open. End any Relay first.
func (o *Outbox) Close() error {
	o.core.Close()
	return nil
}
