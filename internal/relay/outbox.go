package relay

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/watermilldedup/watermill-dedup/dedup/sqlstore"
	"github.com/watermilldedup/watermill-dedup/internal/outboxdb"
	"github.com/watermilldedup/watermill-dedup/internal/sqldb"
	"github.com/watermilldedup/watermill-dedup/internal/usercode"
)

// Config has the fields of outbox.Config, which describes them.
type Config struct {
	Dialect                                            sqlstore.Dialect
	Schema, TablePrefix                                string
	NoCreate                                           bool
	MaxEventSize, MaxMetadataSize                      int
	PollInterval, Lease, PublishTimeout, MaxRetryDelay time.Duration
	Logger                                             *slog.Logger
}

func (c Config) names() sqldb.Names { return sqldb.Names{Schema: c.Schema, Prefix: c.TablePrefix} }

// SQL returns the statements that create the tables.
func (c Config) SQL() (string, error) { return outboxdb.Schema(string(c.Dialect), c.names()) }

// Outbox is what packages outbox and pgxoutbox have in common, which is all but
// the type of a transaction.
type Outbox struct {
	config Config
	tables *outboxdb.Tables
}

// Open fills in config's defaults, checks it, and opens the tables.
func Open(ctx context.Context, db *sql.DB, config Config) (*Outbox, error) {
	config.MaxEventSize = cmp.Or(config.MaxEventSize, 15<<20)
	config.MaxMetadataSize = cmp.Or(config.MaxMetadataSize, 120<<10)
	config.PollInterval = cmp.Or(config.PollInterval, 50*time.Millisecond)
	config.Lease = cmp.Or(config.Lease, 5*time.Second)
	config.PublishTimeout = cmp.Or(config.PublishTimeout, time.Minute)
	config.MaxRetryDelay = cmp.Or(config.MaxRetryDelay, 10*time.Second)
	config.Logger = usercode.Logger(config.Logger)
	switch {
	case config.MaxEventSize < 0 || config.MaxEventSize > 256<<20:
		return nil, errors.New("outbox: Config.MaxEventSize must be from 1 byte to 256 MiB")
	case config.MaxMetadataSize < 0:
		return nil, errors.New("outbox: Config.MaxMetadataSize must not be negative")
	case min(config.PollInterval, config.PublishTimeout, config.MaxRetryDelay) < time.Millisecond:
		return nil, errors.New("outbox: Config.PollInterval, Config.PublishTimeout and Config.MaxRetryDelay must be at least 1ms")
	case config.Lease < 500*time.Millisecond:
		return nil, fmt.Errorf("outbox: Config.Lease is %v; it must be at least 500ms", config.Lease)
	}
	tables, err := outboxdb.Open(ctx, db, sqldb.Options{Dialect: string(config.Dialect), Names: config.names(), NoCreate: config.NoCreate, Logger: config.Logger})
	if err != nil {
		return nil, fmt.Errorf("outbox: %w", err)
	}
	return &Outbox{config: config, tables: tables}, nil
}

// ErrNoTransaction is the error of adding an event to a nil transaction.
var ErrNoTransaction = errors.New("outbox: the transaction is nil")

// Add writes events in tx.
func (o *Outbox) Add(ctx context.Context, tx sqldb.Session, topic string, events []*message.Message) error {
	limits := outboxdb.Limits{Event: o.config.MaxEventSize, Metadata: o.config.MaxMetadataSize}
	if err := o.tables.Add(ctx, tx, topic, events, limits); err != nil {
		return fmt.Errorf("outbox: topic %.80q: %w", topic, err)
	}
	return nil
}

// Backlog returns how many events wait, and the age of the oldest.
func (o *Outbox) Backlog(ctx context.Context) (events int64, age time.Duration, err error) {
	events, age, err = o.tables.Backlog(ctx)
	if err != nil {
		return 0, 0, fmt.Errorf("outbox: read the backlog: %w", err)
	}
	return events, age, nil
}

// Close leaves the database open.
func (o *Outbox) Close() { o.tables.Close() }

// PublishFunc is a message.Publisher that has nothing to close.
type PublishFunc func(topic string, events ...*message.Message) error

// Publish calls f.
func (f PublishFunc) Publish(topic string, events ...*message.Message) error {
	return f(topic, events...)
}

// Close does nothing.
func (PublishFunc) Close() error { return nil }
