package outboxdb

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"time"

	"github.com/watermilldedup/watermill-dedup/internal/sqldb"
)

// statementTimeout ends the wait for a database that has vanished without a reset.
const statementTimeout = 30 * time.Second

// statement runs one statement. It is called again after a deadlock.
type statement func(context.Context, sqldb.Conn) error

func (t *Tables) write(ctx context.Context, q *sqldb.Query) error {
	return t.alone(ctx, func(ctx context.Context, conn sqldb.Conn) error {
		unlock, err := t.handle.LockWrites(ctx)
		if err != nil {
			return err
		}
		defer unlock()
		_, err = q.Exec(ctx, conn)
		return err
	})
}

// alone runs a statement that the server commits by itself. A relay that froze
// between a write and its COMMIT would keep a lease's row locked, and so its
// topic blocked, for as long as its connection lasted.
func (t *Tables) alone(ctx context.Context, run statement) error {
	return t.withConn(ctx, func(ctx context.Context, conn *sql.Conn) error {
		autocommit := true
		if t.innoDB {
			if err := conn.QueryRowContext(ctx, "SELECT @@autocommit + 0").Scan(&autocommit); err != nil {
				return err
			}
		}
		if autocommit {
			return run(ctx, conn)
		}
		defer restoreAutocommit(ctx, conn)
		if _, err := conn.ExecContext(ctx, "SET autocommit = 1"); err != nil {
			return err
		}
		return run(ctx, conn)
	})
}

// restoreAutocommit leaves the user's connection as it was found, or closes it.
func restoreAutocommit(ctx context.Context, conn *sql.Conn) {
	if _, err := conn.ExecContext(ctx, "SET autocommit = 0"); err != nil {
		_ = conn.Raw(func(any) error { return driver.ErrBadConn })
	}
}

// readCommitted runs a read that must see only what is committed, on the primary,
// and must lock nothing. On MySQL that takes a transaction: the session may read
// uncommitted rows, and proxies send other reads to replicas.
func (t *Tables) readCommitted(ctx context.Context, run statement) error {
	if !t.innoDB {
		return t.alone(ctx, run)
	}
	return t.withConn(ctx, func(ctx context.Context, conn *sql.Conn) error {
		tx, err := conn.BeginTx(ctx, &sql.TxOptions{Isolation: sql.LevelReadCommitted})
		if err != nil {
			return err
		}
		defer tx.Rollback() //nolint:errcheck // It has written nothing.
		return run(ctx, tx)
	})
}

func (t *Tables) withConn(ctx context.Context, run func(context.Context, *sql.Conn) error) error {
	ctx, cancel := context.WithTimeout(ctx, statementTimeout)
	defer cancel()
	return sqldb.Retry(ctx, func() error {
		conn, err := t.handle.DB.Conn(ctx)
		if err != nil {
			return err
		}
		err = run(ctx, conn)
		sqldb.Release(conn, err)
		return err
	})
}
