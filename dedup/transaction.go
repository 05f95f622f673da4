package dedup

import (
	"context"
	"errors"
	"reflect"
	"strings"
	"sync/atomic"
)

// transactionWatch notices work that takes the transaction of watermill-sql's
// subscriber from its context.
//
// That subscriber commits after the ack, once for a whole batch, and tells nobody
// if it rolls back. A completion stored anywhere else could outlive the work's
// effects, and the redelivery would then be skipped. So such work leaves no record.
type transactionWatch struct{ taken atomic.Bool }

// lookedUp is told of each value that the work asks ctx for.
func (w *transactionWatch) lookedUp(ctx context.Context, key, value any) {
	// Outer middleware may have passed the transaction on under a key of its own.
	if value != nil && isTransactionKey(key) || isTransaction(value) && fromSQL(ctx) {
		w.taken.Store(true)
	}
}

// isTransaction knows the transactions of database/sql and pgx, and their wrappers.
func isTransaction(value any) bool {
	switch value.(type) {
	case interface{ Rollback() error }, interface{ Rollback(context.Context) error }:
		return true
	}
	return false
}

// isTransactionKey knows the key by its type, which is private to watermill-sql.
// That covers each of its major versions, and links no SQL code into this package.
func isTransactionKey(key any) bool {
	k := reflect.ValueOf(key)
	return k.Kind() == reflect.String && k.String() == "tx" &&
		strings.HasPrefix(k.Type().PkgPath(), "github.com/ThreeDotsLabs/watermill-sql")
}

var errInTransaction = errors.New("dedup: the work used watermill-sql's transaction, which can still roll back")

// inTransaction reports whether the work, or the publisher of its outputs, has
// taken the subscriber's transaction.
func (a *attempt) inTransaction() bool { return a.work.transaction.taken.Load() }

// reportInTransaction says that work succeeded, but is not deduplicated.
func (a *attempt) reportInTransaction() {
	a.report(Unguarded, 0, errInTransaction)
	a.guard.layer.advise(a.ctx, a.id, adviceTransaction, errInTransaction)
}
