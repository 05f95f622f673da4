package pgxinbox

import (
	"cmp"
	"context"
	"fmt"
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
	tx, count := &ownTx{}, 0
	cancel, err := sqldb.Promptly(ctx, func(ctx context.Context) error {
		conn, err := d.pool.Acquire(ctx)
		if err != nil {
			return err
		}
		tx = newOwnTx(ctx, conn, d.ended)
		count, err = tx.user.start(tx.unwatched, d.begin, first)
		if err != nil {
			tx.End(err)
			return cmp.Or(context.Cause(ctx), err)
		}
		return nil
	}, func() { tx.End(nil) })
	if err != nil {
		return nil, 0, err
	}
	tx.cancel = cancel
	return tx, count, nil
}

func (*driver) Session(tx pgx.Tx) sqldb.Session { return sqlpgx.Session(tx) }

func (*driver) Rollback(ctx context.Context, tx pgx.Tx) { _ = tx.Rollback(ctx) }

// ownTx is a transaction that the inbox began, and its connection.
//
// Its socket is closed when its context ends. That ends the transaction even if
// the code in it goes on running, as database/sql does, and it spares pgx from
// watching the context during each of our statements.
type ownTx struct {
	ctx       context.Context
	unwatched context.Context // It has only the values of ctx.
	cancel    func()
	unwatch   func() bool

	conn *pgxpool.Conn // It is nil once it has been given back.
	user *userTx
}

func newOwnTx(ctx context.Context, conn *pgxpool.Conn, ended pgx.Tx) *ownTx {
	socket := conn.Conn().PgConn().Conn() // Nothing else may be used from another goroutine.
	return &ownTx{
		ctx: ctx, unwatched: context.WithoutCancel(ctx), cancel: func() {},
		unwatch: context.AfterFunc(ctx, func() { _ = socket.Close() }),
		conn:    conn, user: &userTx{conn: conn.Conn(), ended: ended},
	}
}

func (t *ownTx) User() pgx.Tx { return t.user }

func (t *ownTx) Commit() error {
	if t.ctx.Err() != nil {
		return context.Cause(t.ctx)
	}
	if err := t.user.Commit(t.unwatched); err != nil {
		return cmp.Or(context.Cause(t.ctx), sqlpgx.Translate(err))
	}
	return nil
}

// End gives the connection back. The pool drops one that is closed, or still in a transaction.
func (t *ownTx) End(cause error) {
	if t.conn == nil {
		return
	}
	if !t.user.hasEnded() {
		ctx, cancel := context.WithTimeout(t.ctx, rollbackTimeout)
		_ = t.user.Rollback(ctx)
		cancel()
	}
	socketClosed := !t.unwatch()
	if socketClosed || sqldb.ReadOnly(cause) {
		_ = t.conn.Conn().Close(t.ctx)
	}
	t.conn.Release()
	t.conn = nil
	t.cancel()
}
