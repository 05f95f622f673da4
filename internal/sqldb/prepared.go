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

// Prepare returns a statement that is parsed once for each connection. It must be
// called before h is shared.
func (h *Handle) Prepare(ctx context.Context, text ...string) (*sql.Stmt, error) {
	statement, err := h.DB.PrepareContext(ctx, strings.Join(text, ""))
	if err != nil {
		return nil, err
	}
	h.prepared = append(h.prepared, statement)
	return statement, nil
}

// Bind returns a prepared statement with its arguments. The result serves only for
// [Query.Exec], in a transaction of the pool that prepared it.
func Bind(statement *sql.Stmt, args ...any) *Query { return &Query{prepared: statement, args: args} }
