// Package inbox runs work exactly once in an SQL database. It writes a marker,
// under a unique key, in the same transaction as the work's own writes, so that
// either both are committed or neither is. No crash and no flushed cache can
// then lose or double them.
//
// A transaction that deadlocks is run again, and so is the function in it:
// keep that function to SQL, and send anything else through an outbox.
package inbox

import (
	"context"
	"database/sql"
	"fmt"
	"log/slog"
	"time"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/sqlstore"
	"github.com/watermilldedup/watermill-dedup/internal/inboxcore"
	"github.com/watermilldedup/watermill-dedup/internal/sqldb"
)

// Config sets up an [Inbox]. Namespace and Dialect are required.
type Config struct {
	// Namespace names the service, as it does for a Guard.
	Namespace string
	// Dialect is the kind of database.
	Dialect sqlstore.Dialect
	// Retention is how long markers are kept. Default 24 h or, for a message
	// behind a Guard, the Guard's retention if that is longer.
	Retention time.Duration

	// Isolation is the transactions' isolation level. Default the database's.
	Isolation sql.IsolationLevel
	// Timeout bounds a transaction, with its retries and any wait for a
	// duplicate that is still running. Default 5 min.
	Timeout time.Duration
	// MaxBatch is the most messages in one of [Inbox.BatchHandler]'s
	// transactions. Default 256.
	MaxBatch int

	// Schema is the PostgreSQL schema or MySQL database that holds the tables. It
	// must exist. Default the one in which New finds or creates them.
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
	// Logger gets failed purges, failed work of which a part was committed, work
	// that keeps no marker, and panics of the Observer. Default slog.Default().
	Logger *slog.Logger
}

// Inbox runs functions in transactions, once for each key. It is safe for
// concurrent use.
type Inbox struct{ core *inboxcore.Inbox[*sql.Tx] }

// New checks the schema, creating it if need be, and starts the purge. Any
// number of processes may do so at once. ctx covers only this call.
func New(ctx context.Context, db *sql.DB, config Config) (*Inbox, error) {
	core, err := inboxcore.New(ctx, db, driver{config.Isolation}, inboxcore.Config{
		Namespace: config.Namespace, Retention: config.Retention, Timeout: config.Timeout, MaxBatch: config.MaxBatch, Observer: config.Observer,
		Options: sqldb.Options{
			Dialect: string(config.Dialect), Names: config.names(), NoCreate: config.NoCreate, PurgeInterval: config.PurgeInterval, Logger: config.Logger,
		},
	})
	if err != nil {
		return nil, fmt.Errorf("inbox: %w", err)
	}
	return &Inbox{core}, nil
}

// Schema returns the SQL that creates the Inbox's tables.
func Schema(dialect sqlstore.Dialect) (string, error) { return SchemaFor(Config{Dialect: dialect}) }

// SchemaFor is [Schema] for a config's Dialect, Schema and TablePrefix.
func SchemaFor(config Config) (string, error) {
	return sqldb.Inbox.Schema(string(config.Dialect), config.names())
}

func (c Config) names() sqldb.Names { return sqldb.Names{Schema: c.Schema, Prefix: c.TablePrefix} }

// Close stops the purge. It leaves the database open.
func (in *Inbox) Close() error {
	in.core.Close()
	return nil
}
