package sqldb

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"strings"
	"time"
)

// Version is the version of the tables that this release reads and writes.
const Version = 1

// createFor is how long a failing CREATE is retried. Replicas that start
// together make each other's statements fail, IF NOT EXISTS notwithstanding.
const createFor = 5 * time.Second

// Table is one of our tables, as described in docs/formats.md.
type Table struct {
	Name    string
	columns string // beside id, stamp, data and expires_at
}

// The tables.
var (
	Records = Table{"dedup_records", "  prior BIGINT NOT NULL,\n  state SMALLINT NOT NULL,\n  owner %s NOT NULL,\n"}
	Inbox   = Table{"dedup_inbox", ""}
)

func (t Table) statements(d *Dialect) []string {
	columns := fmt.Sprintf("  id %s NOT NULL PRIMARY KEY,\n  stamp BIGINT NOT NULL,\n%s  expires_at BIGINT NOT NULL,\n  data %s NOT NULL",
		d.id, strings.ReplaceAll(t.columns, "%s", strings.Replace(d.id, "1040", "16", 1)), d.blob)
	var index []string
	if d.inlineIndex {
		columns += fmt.Sprintf(",\n  KEY %s_expiry (expires_at)", t.Name)
	} else {
		index = []string{fmt.Sprintf("CREATE INDEX IF NOT EXISTS %s_expiry ON %[1]s (expires_at)", t.Name)}
	}
	return append(append([]string{fmt.Sprintf("CREATE TABLE IF NOT EXISTS %s (\n%s\n)%s", t.Name, columns, d.tableSuffix)}, index...),
		"CREATE TABLE IF NOT EXISTS dedup_schema (\n  name VARCHAR(64) NOT NULL PRIMARY KEY,\n  version INTEGER NOT NULL\n)",
		fmt.Sprintf("%s INTO dedup_schema (name, version) VALUES ('%s', %d)%s", d.InsertNew, t.Name, Version, d.OnConflictSkip))
}

// Schema returns the SQL that creates t in the dialect called name.
func (t Table) Schema(name string) (string, error) {
	d, err := DialectOf(name)
	if err != nil {
		return "", err
	}
	return strings.Join(t.statements(d), ";\n\n") + ";\n", nil
}

// Errors of [Table.Check].
var (
	ErrNoSchema     = errors.New("is not set up")
	ErrOtherVersion = errors.New("has another version")
)

// Check returns nil if t exists in the version that this release knows.
func (t Table) Check(ctx context.Context, db *sql.DB, d *Dialect) error {
	version := 0
	err := Retry(ctx, func() error {
		err := d.Query("SELECT version FROM dedup_schema WHERE name = '", t.Name, "'").Each(ctx, db, func() {}, &version)
		if err == nil && version == Version {
			_, err = d.Query("SELECT id FROM ", t.Name, " WHERE 1 = 0").IDs(ctx, db)
		}
		return err
	})
	switch {
	case err != nil && !missingTable(err):
		return fmt.Errorf("read table %s: %w", t.Name, err)
	case err != nil:
		return fmt.Errorf("table %s %w: %w", t.Name, ErrNoSchema, err)
	case version == 0:
		return fmt.Errorf("table %s %w", t.Name, ErrNoSchema)
	case version != Version:
		return fmt.Errorf("table %s %w: it is %d, and this release knows %d; upgrade the program", t.Name, ErrOtherVersion, version, Version)
	}
	return nil
}

// ensure creates t unless it is there, so that a user who may not create tables
// can start once somebody else has.
func (t Table) ensure(ctx context.Context, db *sql.DB, d *Dialect, create bool) error {
	if err := Retry(ctx, func() error { return db.PingContext(ctx) }); err != nil {
		return fmt.Errorf("reach the database: %w", err)
	}
	err := t.Check(ctx, db, d)
	if !errors.Is(err, ErrNoSchema) {
		return err
	}
	if !create {
		return fmt.Errorf("%w; run the SQL that Schema returns", err)
	}
	for _, statement := range t.statements(d) {
		if err := RetryIf(ctx, createFor, func(error) bool { return true }, func() error {
			return Retry(ctx, func() error {
				_, err := db.ExecContext(ctx, statement)
				return err
			})
		}); err != nil {
			return fmt.Errorf("create table %s; check the dialect, or have an administrator run the SQL that Schema returns: %w", t.Name, err)
		}
	}
	return t.Check(ctx, db, d)
}
