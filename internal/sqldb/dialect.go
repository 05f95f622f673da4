// Package sqldb is what sqlstore and inbox share: the SQL that differs between
// databases, the schema, retries and the purge. It imports no driver.
package sqldb

import (
	"fmt"
	"strconv"
	"strings"
)

// Dialect is the SQL of one kind of database.
type Dialect struct {
	// Kind is "postgres", "mysql" or "sqlite".
	Kind string
	// Blob is the type of a column for a record's data.
	Blob string
	// Now is the database's clock, in Unix milliseconds.
	Now string
	// InsertNew and OnConflictSkip surround an insert that skips existing keys,
	// and whose row count is the number of new ones under any driver setting.
	InsertNew, OnConflictSkip string
	// Latest ends a SELECT that must see rows committed after its transaction began.
	Latest string
	// Upserts is whether ON CONFLICT DO UPDATE ... WHERE ... RETURNING exists.
	Upserts bool
	// LooseTransactions is whether the server starts and ends transactions unasked:
	// DDL commits one, a deadlock undoes one, and COMMIT succeeds after either. With
	// autocommit off, any statement starts one.
	LooseTransactions bool
	// Writers is how many transactions can usefully write at once; 0 is many.
	Writers int

	arrays       bool // lists travel as array parameters, not as literals
	rowAddresses bool // A row can be found by its ctid, with no index.
	binary       string
	quote        string // It surrounds a schema's name, and is empty if there are no schemas.
	schemaOf     string // This query finds the schema of {table}.
	tableSuffix  string
	withoutRowID string
	inlineIndex  bool
}

var dialects = map[string]*Dialect{
	"postgres": {
		Now:       "(date_part('epoch', statement_timestamp()) * 1000)::bigint",
		InsertNew: "INSERT", OnConflictSkip: " ON CONFLICT DO NOTHING", Upserts: true,
		Kind: "postgres", arrays: true, rowAddresses: true, binary: "BYTEA", Blob: "BYTEA", quote: `"`,
		schemaOf: "SELECT nspname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = '{table}'::regclass",
	},
	"mysql": {
		Now:       "CAST(@@timestamp*1000 AS SIGNED)",
		InsertNew: "INSERT IGNORE", Latest: " LOCK IN SHARE MODE", LooseTransactions: true,
		Kind: "mysql", binary: "VARBINARY({size})", Blob: "MEDIUMBLOB", quote: "`", schemaOf: "SELECT DATABASE()",
		tableSuffix: " ENGINE=InnoDB ROW_FORMAT=DYNAMIC", inlineIndex: true,
	},
	"sqlite": {
		Now:       "CAST(round((julianday('now') - 2440587.5) * 86400000) AS INTEGER)",
		InsertNew: "INSERT", OnConflictSkip: " ON CONFLICT DO NOTHING", Upserts: true, Writers: 1,
		Kind: "sqlite", binary: "BLOB", Blob: "BLOB", withoutRowID: " WITHOUT ROWID",
	},
}

// DialectOf returns the dialect called name.
func DialectOf(name string) (*Dialect, error) {
	if d := dialects[name]; d != nil {
		return d, nil
	}
	return nil, fmt.Errorf("the dialect is %q; it must be sqlstore.Postgres, sqlstore.MySQL or sqlstore.SQLite", name)
}

// Binary returns the type of a binary column, of up to size bytes, that can be indexed.
func (d *Dialect) Binary(size int) string {
	return strings.ReplaceAll(d.binary, "{size}", strconv.Itoa(size))
}
