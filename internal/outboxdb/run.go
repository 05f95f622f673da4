package outboxdb

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"time"

	"github.com/watermilldedup/watermill-dedup/internal/sqldb"
)

// statementTimeout ends the wait for a database that vanishes during a statement.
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
	return t.retried(ctx, func(ctx context.Context) (err error) {
		conn, autocommit, err := t.connect(ctx)
		if err != nil {
			return err
		}
		defer func() { sqldb.Release(conn, err) }()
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

// connect returns a connection that has just answered, and whether it commits each
// statement. Asking first tells a host that has vanished from a slow statement.
func (t *Tables) connect(ctx context.Context) (conn *sql.Conn, autocommit bool, err error) {
	question := "SELECT 1"
	if t.innoDB {
		question = "SELECT @@autocommit + 0"
	}
	cancel, err := sqldb.Promptly(ctx, func(ctx context.Context) (err error) {
		conn, err = t.handle.DB.Conn(ctx)
		if err != nil {
			return err
		}
		err = conn.QueryRowContext(ctx, question).Scan(&autocommit)
		if err != nil {
			_ = conn.Close()
		}
		return err
	}, func() { _ = conn.Close() })
	if err != nil {
		return nil, false, err
	}
	cancel()
	return conn, autocommit, nil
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
	return t.retried(ctx, func(ctx context.Context) error {
		tx, err := t.handle.Start(ctx, &sql.TxOptions{Isolation: sql.LevelReadCommitted})
		if err != nil {
			return err
		}
		defer tx.End(nil)
		return run(ctx, tx)
	})
}

// retried calls try, and again after a deadlock, for at most statementTimeout.
func (t *Tables) retried(ctx context.Context, try func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, statementTimeout)
	defer cancel()
	defer time.AfterFunc(time.Second, t.warnOfAFullPool).Stop()
	return sqldb.Retry(ctx, func() error { return try(ctx) })
}

// warnOfAFullPool names a cause of delay that gives no error of its own.
func (t *Tables) warnOfAFullPool() {
	pool := t.handle.DB.Stats()
	if pool.MaxOpenConnections == 0 || pool.InUse < pool.MaxOpenConnections {
		return
	}
	t.fullPoolWarnings.Do(func() {
		t.log.Warn("dedup: the outbox is waiting, and its pool has no free connection; give outbox.New a *sql.DB that handlers do not share",
			"connections", pool.MaxOpenConnections)
	})
}
