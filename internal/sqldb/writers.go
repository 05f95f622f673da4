package sqldb

import (
	"context"
	"database/sql"

	"golang.org/x/sync/semaphore"
)

// writerQueue orders this process's writers to one SQLite file. SQLite has one
// write lock and no queue for it: whoever finds it taken sleeps and tries again,
// so transactions that follow each other closely starve everybody else.
//
// The order of acquisition is transaction, then a connection, then write. So
// whoever holds write never waits for the pool, and since only one transaction
// at a time waits for write, a short write waits for at most one.
type writerQueue struct {
	transaction *semaphore.Weighted
	write       *semaphore.Weighted
}

// sqliteFile names a database by its path or, if it has none, by its pool.
type sqliteFile struct {
	path string
	db   *sql.DB
}

var writerQueues Shared[sqliteFile, *writerQueue]

// joinWriters finds the queue of h's file, which other pools may have open too.
func (h *Handle) joinWriters(ctx context.Context) {
	var position int
	var name string
	var path sql.NullString
	// An error only leaves the file unnamed, and then its pool names it.
	_ = Retry(ctx, func() error {
		return h.DB.QueryRowContext(ctx, "PRAGMA database_list").Scan(&position, &name, &path)
	})
	h.file = sqliteFile{path: path.String}
	if h.file.path == "" {
		h.file.db = h.DB
	}
	fresh := &writerQueue{transaction: semaphore.NewWeighted(1), write: semaphore.NewWeighted(1)}
	h.writers = writerQueues.Join(h.file, fresh)
}

// LockWrites waits until the caller, who must already have a connection, may
// make a few short writes on it. It waits only if the database has one writer.
func (h *Handle) LockWrites(ctx context.Context) (unlock func(), err error) {
	if h.writers == nil {
		return func() {}, nil
	}
	if err := h.writers.write.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	return func() { h.writers.write.Release(1) }, nil
}

// Read is [Query.Each] for a statement that is part of no transaction.
func (h *Handle) Read(ctx context.Context, statement *Query, visit func(), dest ...any) error {
	return h.Alone(ctx, h.DB, func(conn Conn) error { return statement.Each(ctx, conn, visit, dest...) })
}

// Write runs one short statement in its turn, and returns its row count.
func (h *Handle) Write(ctx context.Context, statement *Query) (count int, err error) {
	err = h.Alone(ctx, h.DB, func(conn Conn) error {
		unlock, err := h.LockWrites(ctx)
		if err != nil {
			return err
		}
		defer unlock()
		count, err = statement.Exec(ctx, conn)
		return err
	})
	return count, err
}

// writerConn returns a connection that has the file to itself. The caller closes
// it, and then calls release.
func (h *Handle) writerConn(ctx context.Context) (conn *sql.Conn, release func(), err error) {
	if err := h.writers.transaction.Acquire(ctx, 1); err != nil {
		return nil, nil, err
	}
	conn, err = h.DB.Conn(ctx)
	if err != nil {
		h.writers.transaction.Release(1)
		return nil, nil, err
	}
	unlock, err := h.LockWrites(ctx)
	if err != nil {
		_ = conn.Close()
		h.writers.transaction.Release(1)
		return nil, nil, err
	}
	return conn, func() {
		unlock()
		h.writers.transaction.Release(1)
	}, nil
}
