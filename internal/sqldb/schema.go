package sqldb

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"strings"
	"time"
)

// createFor is how long a failing CREATE is retried. Replicas that start
// together make each other's statements fail, IF NOT EXISTS notwithstanding.
const createFor = 5 * time.Second

// versions is the base name of the table that holds the other tables' versions.
const versions = "schema"

// Table is one of our tables, as described in docs/formats.md.
type Table struct {
	// Base is its name without the prefix.
	Base string
	// Version is the version that this release reads and writes.
	Version int
	// Columns returns the lines between the parentheses of CREATE TABLE.
	Columns func(d *Dialect) []string
	Indexes []Index
	// RowID keeps SQLite's row ID, which AUTOINCREMENT needs.
	RowID bool
	// Expires is whether it has id and expires_at columns, by which it is purged.
	Expires bool
}

// Index is a secondary index, whose name is its table's, "_" and Suffix.
type Index struct{ Suffix, Columns string }

// The tables of the store and the inbox.
var (
	Records = expiringTable("records", func(d *Dialect) []string {
		return []string{"prior BIGINT NOT NULL", "state SMALLINT NOT NULL", "owner " + d.Binary(16) + " NOT NULL"}
	})
	Inbox = expiringTable("inbox", func(*Dialect) []string { return nil })
)

func expiringTable(base string, ownColumns func(*Dialect) []string) Table {
	return Table{
		Base: base, Version: 1, Expires: true, Indexes: []Index{{"expiry", "expires_at"}},
		Columns: func(d *Dialect) []string {
			columns := append([]string{"id " + d.Binary(1040) + " NOT NULL PRIMARY KEY", "stamp BIGINT NOT NULL"}, ownColumns(d)...)
			return append(columns, "expires_at BIGINT NOT NULL", "data "+d.Blob+" NOT NULL")
		},
	}
}

func (t Table) statements(d *Dialect, names Names) []string {
	bare, name, versionTable := names.Bare(t.Base), names.qualified(d, t.Base), names.qualified(d, versions)
	columns := t.Columns(d)
	var indexes []string
	for _, index := range t.Indexes {
		if d.inlineIndex {
			columns = append(columns, fmt.Sprintf("KEY %s_%s (%s)", bare, index.Suffix, index.Columns))
		} else {
			indexes = append(indexes, fmt.Sprintf("CREATE INDEX IF NOT EXISTS %s_%s ON %s (%s)", bare, index.Suffix, name, index.Columns))
		}
	}
	suffix := d.tableSuffix
	if !t.RowID {
		suffix += d.withoutRowID
	}
	create := fmt.Sprintf("CREATE TABLE IF NOT EXISTS %s (\n  %s\n)%s", name, strings.Join(columns, ",\n  "), suffix)
	return append(append([]string{create}, indexes...),
		"CREATE TABLE IF NOT EXISTS "+versionTable+" (\n  name VARCHAR(64) NOT NULL PRIMARY KEY,\n  version INTEGER NOT NULL\n)",
		fmt.Sprintf("%s INTO %s (name, version) VALUES ('%s', %d)%s", d.InsertNew, versionTable, bare, t.Version, d.OnConflictSkip))
}

// Schema returns the SQL that creates t in the dialect called dialect.
func (t Table) Schema(dialect string, names Names) (string, error) {
	d, err := DialectOf(dialect)
	if err != nil {
		return "", err
	}
	if err := names.Validate(d); err != nil {
		return "", err
	}
	return strings.Join(t.statements(d, names), ";\n\n") + ";\n", nil
}

// Errors of [Table.Open].
var (
	ErrNoSchema     = errors.New("is not set up")
	ErrOtherVersion = errors.New("has another version")
)

// check returns t's full name if it exists in the version that this release knows.
func (t Table) check(ctx context.Context, db *sql.DB, d *Dialect, names Names) (string, error) {
	name, version, pinned := names.qualified(d, t.Base), 0, names
	err := Retry(ctx, func() error {
		return d.Alone(ctx, db, func(conn Conn) error {
			err := d.Query("SELECT version FROM ", names.qualified(d, versions), " WHERE name = '", names.Bare(t.Base), "'").Each(ctx, conn, func() {}, &version)
			if err != nil || version != t.Version {
				return err
			}
			if _, err := d.Query("SELECT 1 FROM ", name, " WHERE 1 = 0").IDs(ctx, conn); err != nil {
				return err
			}
			pinned, err = names.pinned(ctx, conn, d, t.Base)
			return err
		})
	})
	switch {
	case err != nil && !missingTable(err):
		return "", fmt.Errorf("read table %s: %w", name, err)
	case err != nil:
		return "", fmt.Errorf("table %s %w: %w", name, ErrNoSchema, err)
	case version == 0:
		return "", fmt.Errorf("table %s %w: %s has no row with its version, as after a dump without data", name, ErrNoSchema, names.qualified(d, versions))
	case version != t.Version:
		return "", fmt.Errorf("table %s %w: it is %d, and this release knows %d; upgrade the program", name, ErrOtherVersion, version, t.Version)
	}
	return pinned.qualified(d, t.Base), nil
}

// ensure creates t unless it is there, so that a user who may not create tables
// can start once somebody else has. It returns t's full name.
func (t Table) ensure(ctx context.Context, db *sql.DB, d *Dialect, names Names, create bool) (string, error) {
	if err := Retry(ctx, func() error { return db.PingContext(ctx) }); err != nil {
		return "", fmt.Errorf("reach the database: %w", err)
	}
	name, err := t.check(ctx, db, d, names)
	if !errors.Is(err, ErrNoSchema) {
		return name, err
	}
	byHand := "run the SQL that Schema returns"
	if names != (Names{}) {
		byHand = "run the SQL that SchemaFor returns"
	}
	if !create {
		return "", fmt.Errorf("%w; %s", err, byHand)
	}
	for _, statement := range t.statements(d, names) {
		err := RetryIf(ctx, createFor, func(err error) bool { return !missingSchema(err) }, func() error {
			return Retry(ctx, func() error {
				return d.Alone(ctx, db, func(conn Conn) error {
					_, err := conn.ExecContext(ctx, statement)
					return err
				})
			})
		})
		if err != nil && missingSchema(err) {
			return "", fmt.Errorf("create table %s: create its schema first, and spell it exactly, letter case included: %w", names.qualified(d, t.Base), err)
		} else if err != nil {
			return "", fmt.Errorf("create table %s; check the dialect, or have an administrator %s: %w", names.qualified(d, t.Base), byHand, err)
		}
	}
	return t.check(ctx, db, d, names)
}
