package sqldb

import (
	"context"
	"database/sql"
	"database/sql/driver"
)

// Alone runs a few statements that are part of no other transaction, and that
// must see current data and take effect.
func (d *Dialect) Alone(ctx context.Context, db *sql.DB, run func(Conn) error) error {
	conn, err := db.Conn(ctx)
	if err != nil {
		return err
	}
	err = d.AloneOn(ctx, conn, run)
	Release(conn, err)
	return err
}

// AloneOn is [Dialect.Alone] on a connection of the caller's. MySQL gets a
// transaction, as its session may have autocommit off, and as proxies send reads
// outside one to replicas.
func (d *Dialect) AloneOn(ctx context.Context, conn *sql.Conn, run func(Conn) error) error {
	if !d.LooseTransactions {
		return run(conn)
	}
	tx, err := conn.BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	defer tx.Rollback() //nolint:errcheck // Nothing is left to undo after a commit.
	if err := run(tx); err != nil {
		return err
	}
	return tx.Commit()
}

// Release gives conn back to its pool. If err shows that its server is no longer
// the primary, the pool drops it, so that the next one is dialled anew.
func Release(conn *sql.Conn, err error) {
	if ReadOnly(err) {
		_ = conn.Raw(func(any) error { return driver.ErrBadConn })
	}
	_ = conn.Close()
}
