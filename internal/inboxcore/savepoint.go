package inboxcore

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/watermilldedup/watermill-dedup/internal/sqldb"
)

var errEnded = errors.New("inbox: the transaction has already ended or failed")

// savepoint is the statements that set work apart in somebody else's transaction.
type savepoint struct {
	name, set, release string
	pending            bool // Its marker is pending while the work runs.
}

func (in *Inbox[T]) newSavepoint() savepoint {
	name := "dedup_" + strconv.FormatInt(sqldb.NewStamp(), 36)
	return savepoint{name: name, set: "SAVEPOINT " + name, release: "RELEASE SAVEPOINT " + name, pending: in.table.LooseTransactions}
}

// within marks u and runs work under a savepoint, so that a caller who commits
// after a failure does not commit a marker for work that was not done.
func (in *Inbox[T]) within(ctx context.Context, tx T, point savepoint, u *unit, work work[T]) error {
	session := in.driver.Session(tx)
	_, err := session.Exec(ctx, in.table.Query(point.set))
	if sqldb.Ended(err) {
		// This is no outage, and deferring the caller's message would not cure it.
		return fmt.Errorf("%w: %w", errEnded, err)
	} else if err != nil {
		return unstartedError{err}
	}
	m := in.newMarking([]*unit{u}, point.pending)
	var fresh []*unit
	released := false
	defer func() {
		if released {
			return
		}
		ctx, cancel := detached(ctx)
		defer cancel()
		if _, err := session.Exec(ctx, in.table.Query("ROLLBACK TO SAVEPOINT ", point.name)); err != nil {
			in.driver.Rollback(ctx, tx)
			m.withdraw(ctx, fresh)
		}
	}()

	inserted, err := session.Exec(ctx, m.insert())
	if err == nil {
		fresh, err = m.complete(ctx, session, inserted)
	}
	if err != nil {
		return unstartedError{err}
	}
	if len(fresh) > 0 {
		if err := work(ctx, tx, fresh); err != nil {
			return err
		}
		if err := m.seal(ctx, session.Exec, fresh); err != nil {
			return fmt.Errorf("inbox: finish the marker: %w", err)
		}
	}
	_, err = session.Exec(ctx, in.table.Query(point.release))
	if point.pending && sqldb.NoSavepoint(err) {
		err = nil // The seal found its marker, so DDL committed the savepoint, and the work is whole.
	}
	released = err == nil
	return err
}

// commitBlocker is the rest of a cursor's declaration. PostgreSQL runs a holdable
// cursor's query at COMMIT, and this one then fails with its own text. The call
// of random keeps the planner from running it sooner.
const commitBlocker = ` CURSOR WITH HOLD FOR SELECT ('dedup: rolled back, as a handler was still running at the commit' || left(random()::text, 0))::int`

// lent is [Inbox.within] for a subscriber's transaction. A subscriber may stop
// waiting for a handler, at its ack deadline or when it closes, and commit. Half
// of the handler's work must not be committed then.
func (in *Inbox[T]) lent(ctx context.Context, tx T, u *unit, work work[T]) error {
	point := in.newSavepoint()
	if in.table.Kind == "postgres" {
		point.set += "; DECLARE " + point.name + commitBlocker
		point.release = "CLOSE " + point.name + "; " + point.release
		return in.within(ctx, tx, point, u, work)
	}

	// Nothing can make another database refuse a commit. So the work is told to end
	// a little before the deadline, and if it does not, the transaction is ended
	// under it. Should the commit still come first, the marker is only pending.
	point.pending = true
	lastMoment := ctx
	if deadline, ok := ctx.Deadline(); ok {
		margin := min(time.Second, time.Until(deadline)/10)
		var cancelLastMoment, cancel context.CancelFunc
		lastMoment, cancelLastMoment = context.WithDeadline(ctx, deadline.Add(-margin))
		defer cancelLastMoment()
		ctx, cancel = context.WithDeadline(ctx, deadline.Add(-2*margin))
		defer cancel()
	}
	stop := context.AfterFunc(lastMoment, func() { in.driver.Rollback(lastMoment, tx) })
	defer stop()
	return in.within(ctx, tx, point, u, work)
}
