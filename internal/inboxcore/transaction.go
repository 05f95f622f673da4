package inboxcore

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"time"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/sqldb"
)

// briefTimeout bounds a statement that runs without its caller's context.
const briefTimeout = 5 * time.Second

// detached returns a context for tidying up, which must happen even if ctx has ended.
func detached(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithoutCancel(ctx), briefTimeout)
}

// work is the user's function, for the units that are fresh.
type work[T any] func(ctx context.Context, tx T, fresh []*unit) error

var errRolledBack = errors.New("the database rolled the transaction back, and the handler did not return the error")

// unstartedError is a failure of the database before the user's function ran.
type unstartedError struct{ cause error }

func (e unstartedError) Error() string {
	return fmt.Sprintf("%v: %v", dedup.ErrUnavailable, sqldb.Explain(e.cause))
}

func (e unstartedError) Unwrap() []error { return []error{dedup.ErrUnavailable, e.cause} }

func unstarted(err error) bool {
	_, ok := errors.AsType[unstartedError](err)
	return ok
}

// transact marks units and runs work in one transaction, again after a conflict.
func (in *Inbox[T]) transact(ctx context.Context, units []*unit, work work[T]) error {
	ctx, cancel := context.WithTimeout(ctx, in.config.Timeout)
	defer cancel()
	return sqldb.Retry(ctx, func() error { return in.try(ctx, units, work) })
}

func (in *Inbox[T]) try(ctx context.Context, units []*unit, work work[T]) (err error) {
	m := in.newMarking(units, in.table.LooseTransactions)
	m.own = true
	tx, inserted, err := in.begin(ctx, m)
	if err != nil {
		return unstartedError{err}
	}
	var unfinished []*unit
	defer func() {
		tx.End(err)
		m.withdraw(ctx, unfinished)
	}()

	session := in.driver.Session(tx.User())
	fresh, err := m.complete(ctx, session, inserted)
	if err != nil {
		return unstartedError{err}
	}
	in.streak.note(len(units), len(fresh))
	if len(fresh) == 0 {
		return nil
	}
	unfinished = fresh
	if err := work(ctx, tx.User(), fresh); err != nil {
		return err
	}
	err = m.finish(ctx, session.Exec, fresh)
	if err == nil {
		err = tx.Commit()
	}
	if err != nil {
		tx.End(err) // Finding out needs a connection, and there may be only one.
		if endedByWork(ctx, err) {
			_ = m.finish(ctx, m.table.Write, fresh) // The read below tells whether this worked.
			err = fmt.Errorf("your function ended the transaction; leave Commit and Rollback, deferred ones too, to the inbox: %w", err)
		}
		if !m.committedAfterAll(ctx, fresh, err) {
			return fmt.Errorf("inbox: commit: %w", err)
		}
	}
	unfinished = nil
	return nil
}

// begin starts a transaction with the insert of m's markers, and returns its row count.
func (in *Inbox[T]) begin(ctx context.Context, m *marking) (Own[T], int, error) {
	if in.table.Kind == "postgres" && len(m.absent) >= leastBet && in.streak.allowsBet() {
		tx, inserted, err := in.driver.Begin(ctx, in.table, m.insertAll())
		if err != nil {
			in.streak.note(len(m.units), 0) // It may be a duplicate's even if the driver does not say so.
		}
		if !sqldb.Duplicate(err) {
			return tx, inserted, err
		}
		in.streak.noteLostBet()
	}
	return in.driver.Begin(ctx, in.table, m.insert())
}

// endedByWork reports whether err shows that the user's function called Commit or Rollback.
func endedByWork(ctx context.Context, err error) bool {
	return errors.Is(err, sql.ErrTxDone) && ctx.Err() == nil
}

// committedAfterAll reports whether work that succeeded was committed in spite of
// err: its reply may have been lost, or the handler may have committed by itself.
// If that cannot be found out, the next try does so.
func (m *marking) committedAfterAll(ctx context.Context, fresh []*unit, err error) bool {
	if sqldb.Conflict(err) {
		return false
	}
	ctx, cancel := detached(ctx)
	defer cancel()
	found, _ := m.committed(ctx, fresh[0], m.stamp)
	return found
}
