// Package pgxoutbox is package outbox for pgx: it runs on a *pgxpool.Pool, and
// adds events in a pgx.Tx. Both use the same tables, so a service can switch
// between them, and either can relay what the other has added.
package pgxoutbox

import (
	"context"
	"database/sql"
	"fmt"
	"log/slog"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"

	"github.com/watermilldedup/watermill-dedup/dedup/outbox"
	"github.com/watermilldedup/watermill-dedup/dedup/sqlstore"
	"github.com/watermilldedup/watermill-dedup/internal/relay"
	"github.com/watermilldedup/watermill-dedup/internal/sqlpgx"
)

// ErrInvalid is [outbox.ErrInvalid].
var ErrInvalid = outbox.ErrInvalid

// Config sets up an [Outbox]. Every field is optional, and has the meaning and
// the default that it has in [outbox.Config].
type Config struct {
	Schema      string
	TablePrefix string
	NoCreate    bool

	MaxEventSize    int
	MaxMetadataSize int

	PollInterval   time.Duration
	Lease          time.Duration
	PublishTimeout time.Duration
	MaxRetryDelay  time.Duration
	Logger         *slog.Logger
}

func (c Config) core() relay.Config {
	return relay.Config{
		Dialect: sqlstore.Postgres, Schema: c.Schema, TablePrefix: c.TablePrefix, NoCreate: c.NoCreate,
		MaxEventSize: c.MaxEventSize, MaxMetadataSize: c.MaxMetadataSize,
		PollInterval: c.PollInterval, Lease: c.Lease, PublishTimeout: c.PublishTimeout, MaxRetryDelay: c.MaxRetryDelay, Logger: c.Logger,
	}
}

// Outbox holds events until they are published. It is safe for concurrent use.
type Outbox struct {
	core *relay.Outbox
	pool *pgxpool.Pool // It is the Outbox's own.
	db   *sql.DB       // It is a view of pool.
}

// New checks the schema, creating it if need be. Any number of processes may do
// so at once. ctx covers only this call.
//
// The Outbox opens up to five connections of its own, with pool's settings, so
// that handlers which fill pool do not hold up the relay.
func New(ctx context.Context, pool *pgxpool.Pool, config Config) (*Outbox, error) {
	own, err := sqlpgx.PoolLike(ctx, pool, relay.MaxConnections)
	if err != nil {
		return nil, fmt.Errorf("outbox: %w", err)
	}
	db := stdlib.OpenDBFromPool(own)
	core, err := relay.Open(ctx, db, config.core())
	if err != nil {
		_ = db.Close()
		own.Close()
		return nil, err
	}
	return &Outbox{core, own, db}, nil
}

// Schema returns the SQL that creates the Outbox's tables.
func Schema() (string, error) { return SchemaFor(Config{}) }

// SchemaFor is [Schema] for a config's Schema and TablePrefix.
func SchemaFor(config Config) (string, error) { return config.core().SQL() }

// Add is [outbox.Outbox.Add] in a pgx.Tx.
func (o *Outbox) Add(ctx context.Context, tx pgx.Tx, topic string, events ...*message.Message) error {
	if tx == nil {
		return relay.ErrNoTransaction
	}
	return o.core.Add(ctx, sqlpgx.Session(tx), topic, events)
}

// Publisher is [outbox.Outbox.Publisher] in a pgx.Tx.
func (o *Outbox) Publisher(ctx context.Context, tx pgx.Tx) message.Publisher {
	return relay.PublishFunc(func(topic string, events ...*message.Message) error { return o.Add(ctx, tx, topic, events...) })
}

// Relay is [outbox.Outbox.Relay].
func (o *Outbox) Relay(ctx context.Context, publisher message.Publisher) error {
	return o.core.Relay(ctx, publisher)
}

// Backlog is [outbox.Outbox.Backlog].
func (o *Outbox) Backlog(ctx context.Context) (events int64, age time.Duration, err error) {
	return o.core.Backlog(ctx)
}

// Close frees what New took, and leaves the caller's pool open. End any Relay first.
func (o *Outbox) Close() error {
	defer o.pool.Close()
	o.core.Close()
	return o.db.Close()
}
