package sqldb

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"sync"
	"time"
)

const (
	// firstPatience is how long the start of a transaction first waits for an answer.
	firstPatience = 3 * time.Second
	// rollbackPatience is how long a rollback is waited for.
	rollbackPatience = 5 * time.Second
	// maxBadConns bounds how many connections are tried when the driver says that
	// it sent nothing. A *sql.DB does this by itself, but a *sql.Conn does not.
	maxBadConns = 3
)

// Promptly calls start, which begins a transaction, and calls it again if it gets
// no answer. A host that vanishes without a reset leaves pooled connections that
// never fail, and cancelling a call is what closes one. Each try waits a little
// longer, so that a server that is only slow is reached too.
//
// If start succeeds too late, undo is called. Otherwise start's context lasts
// until cancel, which the caller must call unless there is an error.
func Promptly(ctx context.Context, start func(context.Context) error, undo func()) (cancel func(), err error) {
	for patience := firstPatience; ; patience += time.Second {
		try, cancel := context.WithCancel(ctx)
		timer := time.AfterFunc(patience, cancel)
		err := start(try)
		inTime := timer.Stop()
		if inTime && err == nil {
			return cancel, nil
		}
		cancel()
		if inTime {
			return nil, err
		}
		if err == nil {
			undo()
		}
	}
}

// Tx is a transaction of ours. Its owner must call End.
type Tx struct {
	*sql.Tx
	ctx  context.Context
	conn *sql.Conn
	// deaf is whether the driver ignores the context in COMMIT and ROLLBACK, as MySQL's does.
	deaf      bool
	committed bool

	releasing sync.Once
	released  func() // It is called once the connection has been given back.
	unwatch   func() bool
}

// Start starts a transaction that writes, and that may last long. If the database
// has one writer, it waits for earlier transactions and for short writes.
func (h *Handle) Start(ctx context.Context, options *sql.TxOptions) (*Tx, error) {
	if h.writers == nil {
		return h.start(ctx, h.DB, options)
	}
	conn, unlock, err := h.writerConn(ctx)
	if err != nil {
		return nil, err
	}
	tx, err := conn.BeginTx(ctx, options)
	if err != nil {
		_ = conn.Close()
		unlock()
		return nil, err
	}
	return (&Tx{Tx: tx, ctx: ctx, conn: conn, released: unlock}).watch(), nil
}

// start starts a transaction on a database server.
func (d *Dialect) start(ctx context.Context, db *sql.DB, options *sql.TxOptions) (tx *Tx, err error) {
	tx = &Tx{ctx: ctx, deaf: d.LooseTransactions}
	begin := func(ctx context.Context) (err error) {
		tx.conn, err = db.Conn(ctx)
		if err != nil {
			return err
		}
		tx.Tx, err = tx.conn.BeginTx(ctx, options)
		if err != nil {
			Release(tx.conn, err)
		}
		return err
	}
	for range maxBadConns {
		tx.released, err = Promptly(ctx, begin, func() { _ = tx.conn.Close() })
		if !errors.Is(err, driver.ErrBadConn) {
			break
		}
	}
	if err != nil {
		return nil, err
	}
	return tx.watch(), nil
}

// watch ends the transaction with its context, even if the code in it goes on running.
func (t *Tx) watch() *Tx {
	t.unwatch = context.AfterFunc(t.ctx, func() { t.release(nil) })
	return t
}

// Commit commits, and returns when the transaction's context ends at the latest.
func (t *Tx) Commit() error {
	err := t.within(t.ctx, t.Tx.Commit)
	t.committed = err == nil
	return err
}

// End rolls back what has not been committed, and frees the connection and the
// next writer. The cause is the transaction's error, if it had one, for [Release].
// It may be called more than once.
func (t *Tx) End(cause error) {
	t.unwatch()
	if t.committed {
		t.release(nil)
		return
	}
	ctx, cancel := context.WithTimeout(t.ctx, rollbackPatience)
	defer cancel()
	_ = t.within(ctx, func() error {
		t.release(cause)
		return nil
	})
}

func (t *Tx) release(cause error) {
	t.releasing.Do(func() {
		_ = t.Rollback()
		Release(t.conn, cause)
		t.released()
	})
}

// within returns from call when ctx ends, even if the driver does not. The call
// then lasts until the operating system gives up on its connection.
func (t *Tx) within(ctx context.Context, call func() error) error {
	if !t.deaf {
		return call()
	}
	result := make(chan error, 1)
	go func() { result <- call() }()
	select {
	case err := <-result:
		return err
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
