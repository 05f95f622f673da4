// Package sqldb is what sqlstore and inbox share: the SQL that differs between
// databases, the schema, retries and the purge. It imports no driver.
package sqldb

import (
	"context"
	"database/sql"
	"fmt"
)

// Dialect is the SQL of one kind of database.
type Dialect struct {
	// Now is the database's clock, in Unix milliseconds.
	Now string
	// InsertNew and OnConflictSkip surround an insert that skips existing keys,
	// and whose row count is the number of new ones under any driver setting.
	InsertNew, OnConflictSkip string
	// Latest ends a SELECT that must see rows committed after its transaction began.
	Latest string
	// Upserts is whether ON CONFLICT DO UPDATE ... WHERE ... RETURNING exists.
	Upserts bool
	// ForgetsRollback is whether COMMIT succeeds after a deadlock has undone the
	// transaction.
	ForgetsRollback bool
	// Writers is how many transactions can usefully write at once; 0 is many.
	Writers int

	arrays      bool // lists travel as array parameters, not as literals
	id, blob    string
	tableSuffix string
	inlineIndex bool
}

var dialects = map[string]*Dialect{
	"postgres": {
		Now:       "(date_part('epoch', statement_timestamp()) * 1000)::bigint",
		InsertNew: "INSERT", OnConflictSkip: " ON CONFLICT DO NOTHING", Upserts: true,
		arrays: true, id: "BYTEA", blob: "BYTEA",
	},
	"mysql": {
		Now:       "CAST(@@timestamp*1000 AS SIGNED)",
		InsertNew: "INSERT IGNORE", Latest: " LOCK IN SHARE MODE", ForgetsRollback: true,
		id: "VARBINARY(1040)", blob: "MEDIUMBLOB", tableSuffix: " ENGINE=InnoDB ROW_FORMAT=DYNAMIC", inlineIndex: true,
	},
	"sqlite": {
		Now:       "CAST(round((julianday('now') - 2440587.5) * 86400000) AS INTEGER)",
		InsertNew: "INSERT", OnConflictSkip: " ON CONFLICT DO NOTHING", Upserts: true, Writers: 1,
		id: "BLOB", blob: "BLOB", tableSuffix: " WITHOUT ROWID",
	},
}

// DialectOf returns the dialect called name.
func DialectOf(name string) (*Dialect, error) {
	if d := dialects[name]; d != nil {
		return d, nil
	}
	return nil, fmt.Errorf("the dialect is %q; it must be sqlstore.Postgres, sqlstore.MySQL or sqlstore.SQLite", name)
}

// Conn is a *sql.DB, a *sql.Conn or a *sql.Tx.
type Conn interface {
	ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error)
	QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error)
}
