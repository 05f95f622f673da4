package main

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/watermilldedup/watermill-dedup/internal/sqldb"
)

// trialRow is a row of doctor's own. Its first column is its key, which is random.
type trialRow struct {
	columns, values string
	// updated is a column to change, or empty if the library never updates the table.
	updated string
}

// trialRows has a row for each table. {key} stands for the key. An event brings its
// own seq, as a rollback would not undo a step of the table's counter.
var trialRows = map[string]trialRow{
	"records":       {"id, stamp, prior, state, owner, expires_at, data", "{key}, 1, 0, 1, {key}, 0, {key}", "stamp"},
	"inbox":         {"id, stamp, expires_at, data", "{key}, 1, 0, {key}", "stamp"},
	"outbox":        {"topic, seq, stamp, added_at, size, id, data", "{key}, {seq}, 1, 0, 0, {key}, {key}", ""},
	"outbox_leases": {"topic, owner, expires_at, failures, reason", "{key}, 1, 0, 0, {key}", "owner"},
}

// checkTable reports on a table, and returns false if it does not exist.
func (b *sqlBackend) checkTable(ctx context.Context, table sqldb.Table, r *report) (exists bool) {
	name := b.names.Bare(table.Base)
	t, err := b.open(ctx, table)
	if errors.Is(err, sqldb.ErrNoSchema) {
		return false
	}
	fix := "Have an administrator GRANT SELECT on " + name + " and " + b.names.Bare("schema") + " to this user, and in PostgreSQL USAGE on their schema."
	if errors.Is(err, sqldb.ErrOtherVersion) {
		fix = "Use the release of dedupctl, and of the service, that matches the schema."
	}
	if !r.attempt("schema of "+name, err, fix) {
		return true
	}
	defer t.Close()
	row := trialRows[table.Base]
	err = sqldb.Retry(ctx, func() error { return row.try(ctx, t) })
	r.attempt("writes to "+name, err, row.cure(t, err))
	return true
}

// try writes the row in a transaction that it never commits, so nobody else sees it.
func (row trialRow) try(ctx context.Context, t *sqldb.Handle) error {
	tx, err := t.DB.BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	defer func() { _ = tx.Rollback() }()

	stamp := sqldb.NewStamp()
	key, seq := fmt.Appendf(nil, "%016x", stamp), fmt.Sprint(-stamp)
	keyColumn, _, _ := strings.Cut(row.columns, ",")
	statements := []string{"INSERT INTO {table} (" + row.columns + ") VALUES (" + strings.ReplaceAll(row.values, "{seq}", seq) + ")"}
	where := " WHERE " + keyColumn + " = {key}"
	if strings.Contains(row.values, "{seq}") {
		where = " WHERE seq = " + seq + " AND topic = {key}" // By the primary key, MySQL locks no gap.
	}
	if row.updated != "" {
		statements = append(statements, "UPDATE {table} SET "+row.updated+" = 2"+where)
	}
	for _, statement := range append(statements, "DELETE FROM {table}"+where) {
		parts := strings.Split(statement, "{key}")
		query := t.Query(strings.Replace(parts[0], "{table}", t.Name, 1))
		for _, part := range parts[1:] {
			query.Bytes(key).Add(part)
		}
		verb, _, _ := strings.Cut(statement, " ")
		if changed, err := query.Exec(ctx, tx); err != nil {
			return fmt.Errorf("%s: %w", verb, err)
		} else if changed != 1 {
			return fmt.Errorf("%s changed %d rows in place of one", verb, changed)
		}
	}
	return nil
}

func (row trialRow) cure(t *sqldb.Handle, err error) string {
	switch {
	case sqldb.Conflict(err) || errors.Is(err, context.DeadlineExceeded):
		return "End the transaction that holds a lock on the table."
	case t.Kind == "sqlite":
		return "Let this user write to the file and its folder, on a disk that has room."
	case sqldb.ReadOnly(err):
		return "Point --store, and the service, at the primary. If this is it, turn off default_transaction_read_only or read_only."
	}
	rights := "SELECT, INSERT, UPDATE, DELETE"
	if row.updated == "" {
		rights = "SELECT, INSERT, DELETE"
	}
	return "Have an administrator GRANT " + rights + " ON " + t.Name + " to this user, and remove any trigger or row policy that stops it."
}
