package sqldb

import (
	"context"
	"database/sql"
)

// Conn is a *sql.DB, a *sql.Conn or a *sql.Tx.
type Conn interface {
	ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error)
	QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error)
}

// Session runs statements through either database/sql or pgx.
type Session interface {
	// Exec is [Query.Exec].
	Exec(ctx context.Context, q *Query) (int, error)
	// Each is [Query.Each]. pgx cannot scan into sql.RawBytes.
	Each(ctx context.Context, q *Query, visit func(), dest ...any) error
}

// Std returns conn as a Session.
func Std(conn Conn) Session { return stdSession{conn} }

type stdSession struct{ conn Conn }

func (s stdSession) Exec(ctx context.Context, q *Query) (int, error) { return q.Exec(ctx, s.conn) }

func (s stdSession) Each(ctx context.Context, q *Query, visit func(), dest ...any) error {
	return q.Each(ctx, s.conn, visit, dest...)
}
