// Package pgxinbox is package inbox for programs that use pgx's own interface:
// it takes a *pgxpool.Pool, and its functions get a pgx.Tx. Both keep the same
// markers in the same table, so a service can use either, or both at once.
//
// A transaction that deadlocks is run again, and so is the function in it:
// keep that function to SQL, and send anything else through an outbox.
package pgxinbox

import (
	"context"
	"database/sql"
	"fmt"
	"log/slog"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/inboxcore"
	"github.com/watermilldedup/watermill-dedup/internal/sqldb"
	"github.com/watermilldedup/watermill-dedup/internal/sqlpgx"
)

const dialect = "postgres"

// Config sets up an [Inbox]. Only Namespace is required.
type Config struct {
	// Namespace names the service, as it does for a Guard.
	Namespace string
	// Retention is how long markers are kept. Default 24 h or, for a message
	// behind a Guard, the Guard's retention if that is longer.
	Retention time.Duration

	// Isolation is the transactions' isolation level. Default the database's.
	Isolation pgx.TxIsoLevel
	// Timeout bounds a transaction, with its retries and any wait for a
	// duplicate that is still running. Default 5 min.
	Timeout time.Duration
	// MaxBatch is the most messages in one of [Inbox.BatchHandler]'s
	// transactions. Default 256.
	MaxBatch int

	// Schema is the schema that holds the tables. It must exist. Default the one
	// in which New finds or creates them.
	Schema string
	// TablePrefix starts the tables' names: up to 32 lower-case letters, digits
	// and underscores. Default "dedup_".
	TablePrefix string
	// NoCreate makes a missing table an error, for those who run [Schema]
	// through their own migrations. By default it is created.
	NoCreate bool
	// PurgeInterval is how often expired markers are looked for. Default 1 min;
	// negative leaves the purge to other processes.
	PurgeInterval time.Duration
	// Observer is told what became of each unit of work. Default none.
	Observer dedup.Observer
	// Logger gets failed purges, work that keeps no marker, and panics of the
	// Observer. Default slog.Default().
	Logger *slog.Logger
}

func (c Config) names() sqldb.Names { return sqldb.Names{Schema: c.Schema, Prefix: c.TablePrefix} }

// Inbox runs functions in transactions, once for each key. It is safe for
// concurrent use.
type Inbox struct {
	core *inboxcore.Inbox[pgx.Tx]
	db   *sql.DB
}

// New checks the schema, creating it if need be, and starts the purge. Any
// number of processes may do so at once. ctx covers only this call.
func New(ctx context.Context, pool *pgxpool.Pool, config Config) (*Inbox, error) {
	db, err := sqlpgx.DB(pool)
	if err != nil {
		return nil, fmt.Errorf("pgxinbox: %w", err)
	}
	db.SetMaxOpenConns(int(pool.Stat().MaxConns())) // Batches and the purge take their share of this.
	in := &Inbox{db: db}
	driver, err := newDriver(ctx, pool, config.Isolation)
	if err == nil {
		in.core, err = inboxcore.New(ctx, db, driver, inboxcore.Config{
			Namespace: config.Namespace, Retention: config.Retention, Timeout: config.Timeout, MaxBatch: config.MaxBatch, Observer: config.Observer,
			Options: sqldb.Options{Dialect: dialect, Names: config.names(), NoCreate: config.NoCreate, PurgeInterval: config.PurgeInterval, Logger: config.Logger},
		})
	}
	if err != nil {
		_ = db.Close()
		return nil, fmt.Errorf("pgxinbox: %w", err)
	}
	return in, nil
}

// Schema returns the SQL that creates the Inbox's tables.
func Schema() (string, error) { return SchemaFor(Config{}) }

// SchemaFor is [Schema] for a config's Schema and TablePrefix.
func SchemaFor(config Config) (string, error) { return sqldb.Inbox.Schema(dialect, config.names()) }

// Close stops the purge. It leaves the pool open.
func (in *Inbox) Close() error {
	in.core.Close()
	return in.db.Close()
}
