package dedup

import (
	"context"
	"time"
)

const adviceInboxTransaction advice = "dedup: work in a transaction of the inbox's also uses watermill-sql's, so it keeps no marker " +
	"and its duplicates run; use the inbox's HandlerTx or DoTx, which record it in watermill-sql's transaction"

// WatchedContext does for a plain function what a [Pass] does for a handler: it
// notices when watermill-sql's transaction is taken from it. Programs need it only
// to build on a [Layer].
type WatchedContext struct {
	context.Context
	transaction transactionWatch
}

// Value implements [context.Context].
func (c *WatchedContext) Value(key any) any {
	value := c.Context.Value(key)
	c.transaction.lookedUp(c.Context, key, value)
	return value
}

// TookTransaction is [Pass.TookTransaction] for the function that was given c.
func (c *WatchedContext) TookTransaction() bool { return c.transaction.taken.Load() }

// ReportTransaction reports the work that began then as [Unguarded], because it
// took watermill-sql's transaction. It logs the cure once a minute for each scope.
func (l *Layer) ReportTransaction(ctx context.Context, id ID, began time.Time) {
	l.Observe(ctx, Event{ID: id, Outcome: Unguarded, Duration: time.Since(began), Err: errInTransaction})
	l.advise(ctx, id, adviceInboxTransaction, errInTransaction)
}
