// Package inboxcore is the inbox, for any driver's transactions. Packages inbox
// and pgxinbox give it a [Driver], and document it.
package inboxcore

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"time"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/record"
	"github.com/watermilldedup/watermill-dedup/internal/sqldb"
	"github.com/watermilldedup/watermill-dedup/internal/usercode"
)

const defaultRetention = 24 * time.Hour

// Driver is a way to talk to the database, whose users know a transaction as T.
type Driver[T any] interface {
	// Begin starts a transaction that lasts no longer than ctx, runs first in it,
	// and returns first's row count. After an error there is nothing to end.
	Begin(ctx context.Context, table *sqldb.Handle, first *sqldb.Query) (Own[T], int, error)
	// Session runs statements in tx.
	Session(tx T) sqldb.Session
	// Rollback ends a transaction of the user's that must not be committed.
	Rollback(ctx context.Context, tx T)
}

// Own is a transaction that the inbox began.
type Own[T any] interface {
	// User returns it as the user's function gets it.
	User() T
	Commit() error
	// End is [sqldb.Tx.End].
	End(cause error)
}

// Config is what the public configs have in common.
type Config struct {
	sqldb.Options
	Namespace          string
	Retention, Timeout time.Duration
	MaxBatch           int
	Observer           dedup.Observer
}

// Inbox runs functions in transactions, once for each key.
type Inbox[T comparable] struct {
	markers
	driver Driver[T]
	config Config
	rules  dedup.MiddlewareConfig
	layer  *dedup.Layer
	streak *streak
}

// New opens the markers' table. Whatever is part of no user's transaction goes through db.
func New[T comparable](ctx context.Context, db *sql.DB, driver Driver[T], config Config) (*Inbox[T], error) {
	config.Timeout = cmp.Or(config.Timeout, 5*time.Minute)
	config.MaxBatch = cmp.Or(config.MaxBatch, 256)
	config.Logger = usercode.Logger(config.Logger)
	switch {
	case config.Namespace == "" || len(config.Namespace) > dedup.MaxName:
		return nil, fmt.Errorf("Config.Namespace is required, and may have %d bytes; set it to the service's name", dedup.MaxName)
	case config.Retention != 0 && config.Retention < time.Millisecond:
		return nil, fmt.Errorf("Config.Retention is %v; it must be at least 1ms", config.Retention)
	case config.Timeout < 0 || config.MaxBatch < 0:
		return nil, errors.New("Config.Timeout and Config.MaxBatch must not be negative")
	}
	table, err := sqldb.Inbox.Open(ctx, db, config.Options)
	if err != nil {
		return nil, err
	}
	return &Inbox[T]{
		markers: markers{table: table, lease: config.Timeout, log: config.Logger, lone: newLoneStatements(ctx, table)},
		driver:  driver, config: config, streak: &streak{},
		layer: dedup.NewLayer(dedup.LayerConfig{
			Namespace: config.Namespace, Retention: config.Retention, Wait: config.Timeout,
			Observer: config.Observer, Logger: config.Logger, Inherit: true,
		}),
	}, nil
}

// Close stops the purge.
func (in *Inbox[T]) Close() { in.table.Close() }

// Do runs fn in a transaction of its own.
func (in *Inbox[T]) Do(ctx context.Context, call dedup.Call, fn func(context.Context, T) ([]byte, error)) (dedup.Result, error) {
	return in.do(ctx, call, fn, dedup.Committed, func(u *unit, work work[T]) (err error) {
		_ = sqldb.RetryIf(ctx, in.config.Timeout, func(error) bool { return true }, func() error {
			err = in.transact(ctx, []*unit{u}, work)
			if err == nil && u.busy() {
				return u.err
			}
			return nil
		})
		return err
	})
}

// DoTx runs fn in a transaction of the caller's.
func (in *Inbox[T]) DoTx(ctx context.Context, tx T, call dedup.Call, fn func(context.Context, T) ([]byte, error)) (dedup.Result, error) {
	return in.do(ctx, call, fn, dedup.Staged, func(u *unit, work work[T]) error {
		return in.within(ctx, tx, in.newSavepoint(), u, work)
	})
}

func (in *Inbox[T]) do(ctx context.Context, call dedup.Call, fn func(context.Context, T) ([]byte, error), success dedup.Outcome, run func(*unit, work[T]) error) (dedup.Result, error) {
	if ctx.Err() != nil {
		return dedup.Result{}, context.Cause(ctx)
	}
	u, err := in.newUnit(call)
	if err != nil {
		return dedup.Result{}, in.layer.Refuse(ctx, u.id, u.began, err)
	}
	err = run(u, func(ctx context.Context, tx T, _ []*unit) (err error) {
		watched := &dedup.WatchedContext{Context: dedup.ContextWithID(ctx, u.id)}
		u.watch = watched
		u.result, err = fn(watched, tx)
		return usercode.Error(err)
	})
	err = in.report(ctx, u, success, err)
	switch {
	case err != nil:
		return dedup.Result{}, err
	case u.fresh:
		return dedup.Result{Data: u.result, Unrecorded: u.unguarded}, nil
	case u.found.Kind == record.Dropped:
		return dedup.Result{Replayed: true}, dedup.ErrResultTooLarge
	}
	return dedup.Result{Data: u.found.Result(), Replayed: true}, nil
}

// newUnit returns a unit even with an error, which serves only to report it.
func (in *Inbox[T]) newUnit(call dedup.Call) (*unit, error) {
	u := &unit{
		id:  dedup.ID{Namespace: in.config.Namespace, Scope: call.Scope, Key: call.Key},
		sum: record.SumOf(call.Fingerprint), retention: cmp.Or(call.Retention, in.config.Retention, defaultRetention), began: time.Now(),
	}
	if u.retention < time.Millisecond {
		return u, dedup.Permanent(fmt.Errorf("inbox: Retention is %v; it must be at least 1ms", u.retention))
	}
	if err := u.id.Validate(); err != nil {
		return u, err
	}
	u.key = sqldb.EncodeID(u.id)
	return u, nil
}

// report tells the observer how u ended, and returns its error. The outcome of
// work that ran and did not fail is success.
func (in *Inbox[T]) report(ctx context.Context, u *unit, success dedup.Outcome, err error) error {
	if unstarted(err) || err == nil && u.err != nil {
		return in.layer.Refuse(ctx, u.id, u.began, cmp.Or(err, u.err))
	}
	if err == nil && u.unguarded {
		in.layer.ReportTransaction(ctx, u.id, u.began)
		return nil
	}
	outcome := dedup.AlreadyCommitted
	if err != nil {
		outcome = dedup.RolledBack
	} else if u.fresh {
		outcome = success
	}
	in.layer.Observe(ctx, dedup.Event{ID: u.id, Outcome: outcome, Duration: time.Since(u.began), Err: err})
	return err
}
