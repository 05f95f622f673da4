package pgxinbox

import (
	"context"
	"fmt"
	"net"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/watermilldedup/watermill-dedup/internal/inboxcore"
	"github.com/watermilldedup/watermill-dedup/internal/sqldb"
	"github.com/watermilldedup/watermill-dedup/internal/sqlpgx"
)

// rollbackTimeout bounds a rollback, after which its connection is dropped.
const rollbackTimeout = 5 * time.Second

// driver is the [inboxcore.Driver] for pgx.
type driver struct {
	pool  *pgxpool.Pool
	begin string
	// ended is a transaction that has ended, and so refuses every call.
	ended pgx.Tx
}

func newDriver(ctx context.Context, pool *pgxpool.Pool, isolation pgx.TxIsoLevel) (*driver, error) {
	d := &driver{pool: pool, begin: "begin"}
	switch isolation {
	case "":
	case pgx.Serializable, pgx.RepeatableRead, pgx.ReadCommitted, pgx.ReadUncommitted:
		d.begin += " isolation level " + string(isolation)
	default:
		return nil, fmt.Errorf("Config.Isolation is %q; it must be one of pgx's levels, such as pgx.Serializable", isolation)
	}
	var err error
	d.ended, err = pool.Begin(ctx)
	if err == nil {
		err = d.ended.Rollback(ctx)
	}
	if err != nil {
		return nil, fmt.Errorf("reach the database: %w", err)
	}
	return d, nil
}

func (d *driver) Begin(ctx context.Context, _ *sqldb.Handle, first *sqldb.Query) (inboxcore.Own[pgx.Tx], int, error) {
	tx, count := &ownTx{ctx: ctx}, 0
	cancel, err := sqldb.Promptly(ctx, func(ctx context.Context) (err error) {
		tx.conn, err = d.pool.Acquire(ctx)
		if err != nil {
			return err
		}
		tx.user = &userTx{conn: tx.conn.Conn(), ended: d.ended}
		count, err = tx.user.start(ctx, d.begin, first)
		if err != nil {
			tx.release(err)
		}
		return err
	}, func() { tx.release(nil) })
	if err != nil {
		return nil, 0, err
	}
	cancel()
	tx.watch(tx.conn.Conn().PgConn().Conn())
	return tx, count, nil
}

func (*driver) Session(tx pgx.Tx) sqldb.Session { return sqlpgx.Session(tx) }

func (*driver) Rollback(ctx context.Context, tx pgx.Tx) { _ = tx.Rollback(ctx) }

// ownTx is a transaction that the inbox began, and its connection.
type ownTx struct {
	ctx     context.Context
	conn    *pgxpool.Conn // It is nil once it has been given back.
	user    *userTx
	unwatch func() bool
}

// watch ends the transaction with its context, even if the code in it goes on
// running, as database/sql does. Only the socket may be used from another goroutine.
func (t *ownTx) watch(socket net.Conn) {
	t.unwatch = context.AfterFunc(t.ctx, func() { _ = socket.Close() })
}

func (t *ownTx) User() pgx.Tx { return t.user }

func (t *ownTx) Commit() error { return t.user.Commit(t.ctx) }

func (t *ownTx) End(cause error) {
	if t.conn == nil {
		return
	}
	if !t.unwatch() {
		_ = t.conn.Conn().Close(t.ctx) // The pool must not lend it while its socket is being closed.
	}
	t.release(cause)
}

// release gives the connection back. The pool drops one that is closed, or still
// in a transaction.
func (t *ownTx) release(cause error) {
	if !t.user.hasEnded() {
		ctx, cancel := context.WithTimeout(t.ctx, rollbackTimeout)
		defer cancel()
		_ = t.user.Rollback(ctx)
	}
	if sqldb.ReadOnly(cause) {
		_ = t.conn.Conn().Close(t.ctx)
	}
	t.conn.Release()
	t.conn = nil
}
