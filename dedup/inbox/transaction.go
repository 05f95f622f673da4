package inbox

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/sqldb"
)

// checkTimeout bounds statements that must run although their context has ended.
const checkTimeout = 5 * time.Second

// work is the user's function, for the units that are fresh.
type work func(ctx context.Context, tx *sql.Tx, fresh []*unit) error

var errRolledBack = errors.New("inbox: the database rolled the transaction back, and the handler did not return the error")

// unstartedError is a failure of the database before the user's function ran.
type unstartedError struct{ cause error }

func (e unstartedError) Error() string   { return fmt.Sprintf("%v: %v", dedup.ErrUnavailable, e.cause) }
func (e unstartedError) Unwrap() []error { return []error{dedup.ErrUnavailable, e.cause} }

func unstarted(err error) bool { return errors.As(err, new(unstartedError)) }

// transact marks units and runs work in one transaction, again after a conflict.
func (in *Inbox) transact(ctx context.Context, units []*unit, work work) error {
	ctx, cancel := context.WithTimeout(ctx, in.config.Timeout)
	defer cancel()
	if in.writers != nil {
		if err := in.writers.Acquire(ctx, 1); err != nil {
			return unstartedError{err}
		}
		defer in.writers.Release(1)
	}
	return sqldb.Retry(ctx, func() error { return in.try(ctx, units, work) })
}

func (in *Inbox) try(ctx context.Context, units []*unit, work work) error {
	tx, err := in.table.DB.BeginTx(ctx, &sql.TxOptions{Isolation: in.config.Isolation})
	if err != nil {
		return unstartedError{err}
	}
	defer tx.Rollback() //nolint:errcheck // nothing is left to undo after a commit

	stamp := sqldb.NewStamp()
	fresh, err := in.mark(ctx, tx, units, stamp)
	if err != nil {
		return unstartedError{err}
	}
	if len(fresh) == 0 {
		return nil
	}
	if err := work(ctx, tx, fresh); err != nil {
		return err
	}
	if in.table.ForgetsRollback {
		if ours, err := in.holds(ctx, tx, fresh[0], stamp); !ours {
			return cmp.Or(err, errRolledBack)
		}
	}
	if err := tx.Commit(); err != nil && (sqldb.Conflict(err) || !in.committed(ctx, fresh[0], stamp)) {
		return fmt.Errorf("inbox: commit: %w", err)
	}
	return nil
}

// committed reports whether a commit that failed is known to have happened. If
// it happened unknown to us, the next try finds the marker.
func (in *Inbox) committed(ctx context.Context, u *unit, stamp int64) bool {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), checkTimeout)
	defer cancel()
	ours, _ := in.holds(ctx, in.table.DB, u, stamp)
	return ours
}

// holds reports whether u's marker is the one that was written with stamp.
func (in *Inbox) holds(ctx context.Context, conn sqldb.Conn, u *unit, stamp int64) (bool, error) {
	var writer int64
	err := in.table.Select("stamp", "dedup_inbox", [][]byte{u.key}).Add(in.table.Latest).Each(ctx, conn, func() {}, &writer)
	return err == nil && writer == stamp, err
}

// within marks units and runs work under a savepoint, so that a caller who
// commits after a failure does not commit a marker for work that was not done.
func (in *Inbox) within(ctx context.Context, tx *sql.Tx, units []*unit, work work) error {
	stamp := sqldb.NewStamp()
	savepoint := "SAVEPOINT dedup_" + strconv.FormatInt(stamp, 36)
	if _, err := tx.ExecContext(ctx, savepoint); err != nil {
		return unstartedError{err}
	}
	done := false
	defer func() {
		if done {
			return
		}
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), checkTimeout)
		defer cancel()
		if _, err := tx.ExecContext(ctx, "ROLLBACK TO "+savepoint); err != nil {
			_ = tx.Rollback()
		}
	}()

	fresh, err := in.mark(ctx, tx, units, stamp)
	if err != nil {
		return unstartedError{err}
	}
	if len(fresh) > 0 {
		if err := work(ctx, tx, fresh); err != nil {
			return err
		}
	}
	_, err = tx.ExecContext(ctx, "RELEASE "+savepoint)
	done = err == nil
	return err
}
