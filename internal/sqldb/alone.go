package sqldb

import (
	"context"
	"database/sql"
	"database/sql/driver"
)

// Alone runs a few statements that are part of no other transaction, and that
// must see current data and take effect. MySQL gets a transaction, as its session
// may have autocommit off, and as proxies send reads outside one to replicas.
func (d *Dialect) Alone(ctx context.Context, db *sql.DB, run func(Conn) error) (err error) {
	if !d.LooseTransactions {
		conn, err := db.Conn(ctx)
		if err != nil {
			return err
		}
		err = run(conn)
		Release(conn, err)
		return err
	}
	tx, err := d.start(ctx, db, nil)
	if err != nil {
		return err
	}
	defer func() { tx.End(err) }()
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
