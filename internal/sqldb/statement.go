package sqldb

import (
	"context"
	"database/sql"
	"strings"
)

// transaction is a *sql.Tx or a [Tx].
type transaction interface {
	StmtContext(ctx context.Context, statement *sql.Stmt) *sql.Stmt
}

// Statement is text with placeholders, which is put together once and run often.
type Statement struct {
	text     string
	prepared *sql.Stmt
}

// NewStatement is for drivers that keep prepared statements by themselves, as pgx does.
func NewStatement(text ...string) *Statement { return &Statement{text: strings.Join(text, "")} }

// Prepare returns a Statement that is parsed once for each connection, and that runs
// only in transactions of h's pool. It must be called before h is shared.
func (h *Handle) Prepare(ctx context.Context, text ...string) (*Statement, error) {
	prepared, err := h.DB.PrepareContext(ctx, strings.Join(text, ""))
	if err != nil {
		return nil, err
	}
	h.prepared = append(h.prepared, prepared)
	return &Statement{prepared: prepared}, nil
}

// With returns a Query that runs s with args. Nothing can be added to it, and it returns no rows.
// If the server cannot keep s prepared, plain makes the query that runs in its place.
func (s *Statement) With(plain func() *Query, args ...any) *Query {
	return &Query{fixed: s, plain: plain, args: args}
}

func (q *Query) execFixed(ctx context.Context, conn Conn) (sql.Result, error) {
	if q.fixed.prepared == nil {
		return conn.ExecContext(ctx, q.fixed.text, q.args...)
	}
	result, err := conn.(transaction).StmtContext(ctx, q.fixed.prepared).ExecContext(ctx, q.args...)
	if unprepared(err) {
		return q.plain().exec(ctx, conn)
	}
	return result, err
}
