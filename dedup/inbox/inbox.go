// Package inbox runs work exactly once in an SQL database. It writes a marker,
// under a unique key, in the same transaction as the work's own writes, so that
// either both are committed or neither is. No crash and no flushed cache can
// then lose or double them.
//
// A transaction that deadlocks is run again, and so is the function in it:
// keep that function to SQL, and send anything else through an outbox.
package inbox

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/sqlstore"
	"github.com/watermilldedup/watermill-dedup/internal/record"
	"github.com/watermilldedup/watermill-dedup/internal/sqldb"
	"github.com/watermilldedup/watermill-dedup/internal/usercode"
)

const defaultRetention = 24 * time.Hour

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
	// Logger gets failed purges, and panics of the Observer. Default slog.Default().
	Logger *slog.Logger
}

// Inbox runs functions in transactions, once for each key. Its markers are in
// the table dedup_inbox. It is safe for concurrent use.
type Inbox struct {
	config  Config
	rules   dedup.MiddlewareConfig
	layer   *dedup.Layer
	table   *sqldb.Handle
	checker *gatherer // of commits
}

// New checks the schema, creating it if need be, and starts the purge. Any
// number of processes may do so at once. ctx covers only this call.
func New(ctx context.Context, db *sql.DB, config Config) (*Inbox, error) {
	config.Timeout = cmp.Or(config.Timeout, 5*time.Minute)
	config.MaxBatch = cmp.Or(config.MaxBatch, 256)
	config.Logger = usercode.Logger(config.Logger)
	switch {
	case config.Namespace == "" || len(config.Namespace) > dedup.MaxName:
		return nil, fmt.Errorf("inbox: Config.Namespace is required, and may have %d bytes; set it to the service's name", dedup.MaxName)
	case config.Retention != 0 && config.Retention < time.Millisecond:
		return nil, fmt.Errorf("inbox: Config.Retention is %v; it must be at least 1ms", config.Retention)
	case config.Timeout < 0 || config.MaxBatch < 0:
		return nil, errors.New("inbox: Config.Timeout and Config.MaxBatch must not be negative")
	}
	table, err := sqldb.Inbox.Open(ctx, db, sqldb.Options{
		Dialect: string(config.Dialect), Names: config.names(), NoCreate: config.NoCreate, PurgeInterval: config.PurgeInterval, Logger: config.Logger,
	})
	if err != nil {
		return nil, fmt.Errorf("inbox: %w", err)
	}
	in := &Inbox{config: config, table: table}
	in.layer = dedup.NewLayer(dedup.LayerConfig{
		Namespace: config.Namespace, Retention: config.Retention, Wait: config.Timeout,
		Observer: config.Observer, Logger: config.Logger, Inherit: true,
	})
	in.checker = &gatherer{maxRunning: concurrentBatches, maxBatch: config.MaxBatch, timeout: config.Timeout, run: in.checkMarkers}
	return in, nil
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
	in.table.Close()
	return nil
}

// Do runs fn in a transaction unless the call's key has been committed, and
// returns fn's result, fresh or stored. A concurrent duplicate waits for the
// first to end. The call's Lease and Wait are unused. fn must not end tx.
//
// Its own errors are those of [dedup.Guard.Do].
func (in *Inbox) Do(ctx context.Context, call dedup.Call, fn func(ctx context.Context, tx *sql.Tx) ([]byte, error)) (dedup.Result, error) {
	return in.do(ctx, call, fn, in.transact)
}

// DoTx is [Inbox.Do] inside a transaction of the caller's, which the caller
// commits, and retries if it deadlocks. If fn fails, its writes and the marker
// are undone, and the transaction goes on.
func (in *Inbox) DoTx(ctx context.Context, tx *sql.Tx, call dedup.Call, fn func(ctx context.Context, tx *sql.Tx) ([]byte, error)) (dedup.Result, error) {
	return in.do(ctx, call, fn, func(ctx context.Context, units []*unit, work work) error {
		return in.within(ctx, tx, units, work)
	})
}

func (in *Inbox) do(ctx context.Context, call dedup.Call, fn func(context.Context, *sql.Tx) ([]byte, error), run func(context.Context, []*unit, work) error) (dedup.Result, error) {
	if ctx.Err() != nil {
		return dedup.Result{}, context.Cause(ctx)
	}
	u, err := in.newUnit(call)
	if err != nil {
		return dedup.Result{}, in.layer.Refuse(ctx, u.id, u.began, err)
	}
	var data []byte
	err = run(ctx, []*unit{u}, func(ctx context.Context, tx *sql.Tx, _ []*unit) (err error) {
		data, err = fn(dedup.ContextWithID(ctx, u.id), tx)
		if err != nil || len(data) == 0 {
			return usercode.Error(err)
		}
		body := record.Body{Sum: u.sum}
		body.Kind, body.Payload = record.ForResult(data)
		_, err = in.table.Query("UPDATE ", in.table.Name, " SET data = ").Bytes(body.Encode()).WhereID([][]byte{u.key}).Exec(ctx, tx)
		return err
	})
	err = in.report(ctx, u, err)
	switch {
	case err != nil:
		return dedup.Result{}, err
	case u.fresh:
		return dedup.Result{Data: data}, nil
	case u.found.Kind == record.Dropped:
		return dedup.Result{Replayed: true}, dedup.ErrResultTooLarge
	}
	return dedup.Result{Data: u.found.Result(), Replayed: true}, nil
}

// report tells the observer how u ended, and returns its error.
func (in *Inbox) report(ctx context.Context, u *unit, err error) error {
	if unstarted(err) || err == nil && u.err != nil {
		return in.layer.Refuse(ctx, u.id, u.began, cmp.Or(err, u.err))
	}
	outcome := dedup.AlreadyCommitted
	if err != nil {
		outcome = dedup.RolledBack
	} else if u.fresh {
		outcome = dedup.Committed
	}
	in.layer.Observe(ctx, dedup.Event{ID: u.id, Outcome: outcome, Duration: time.Since(u.began), Err: err})
	return err
}
