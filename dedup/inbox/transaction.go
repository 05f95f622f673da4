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

// briefTimeout bounds a statement that runs without its caller's context.
const briefTimeout = 5 * time.Second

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
	return sqldb.Retry(ctx, func() error { return in.try(ctx, units, work) })
}

func (in *Inbox) try(ctx context.Context, units []*unit, work work) error {
	tx, end, err := in.table.Begin(ctx, &sql.TxOptions{Isolation: in.config.Isolation})
	if err != nil {
		return unstartedError{err}
	}
	defer end()

	fresh, err := in.mark(ctx, tx, units, sqldb.NewStamp())
	if err != nil {
		return unstartedError{err}
	}
	if len(fresh) == 0 {
		return nil
	}
	if err := work(ctx, tx, fresh); err != nil {
		return err
	}
	// A commit that failed may have happened, and on MySQL one that succeeded may
	// have had nothing left to commit. The marker tells. If it cannot be read,
	// the next try finds it.
	err = tx.Commit()
	if sqldb.Conflict(err) || err == nil && !in.table.LooseTransactions {
		return err
	}
	end() // The check needs a connection, and there may be only one.
	if unsure := in.checker.submit(context.WithoutCancel(ctx), fresh[0]); unsure != nil {
		return fmt.Errorf("inbox: commit: %w", cmp.Or(err, unsure))
	}
	return nil
}

// checkMarkers tells each entry whether the marker that it wrote is committed.
func (in *Inbox) checkMarkers(ctx context.Context, batch []*entry) {
	ids, committed := make([][]byte, len(batch)), make(map[int64]bool, len(batch))
	for i, e := range batch {
		ids[i] = e.key
	}
	var stamp int64
	err := sqldb.Retry(ctx, func() error {
		return in.table.Select("stamp", in.table.Name, ids).Each(ctx, in.table.DB, func() { committed[stamp] = true }, &stamp)
	})
	for _, e := range batch {
		if committed[e.stamp] {
			e.result <- nil
		} else {
			e.result <- cmp.Or(err, errRolledBack)
		}
	}
}

// within marks units and runs work under a savepoint, so that a caller who
// commits after a failure does not commit a marker for work that was not done.
func (in *Inbox) within(ctx context.Context, tx *sql.Tx, units []*unit, work work) error {
	stamp := sqldb.NewStamp()
	savepoint := "SAVEPOINT dedup_" + strconv.FormatInt(stamp, 36)
	_, err := tx.ExecContext(ctx, savepoint)
	if sqldb.Ended(err) {
		// This is no outage, and deferring the caller's message would not cure it.
		return fmt.Errorf("inbox: the transaction has already ended or failed: %w", err)
	} else if err != nil {
		return unstartedError{err}
	}
	done := false
	defer func() {
		if done {
			return
		}
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), briefTimeout)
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
