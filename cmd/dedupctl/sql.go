package main

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"net"
	"net/url"
	"os"
	"strings"

	"github.com/go-sql-driver/mysql"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/stdlib"
	_ "modernc.org/sqlite" // the driver

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/sqlstore"
	"github.com/watermilldedup/watermill-dedup/internal/outboxdb"
	"github.com/watermilldedup/watermill-dedup/internal/sqldb"
)

const sqlPage = 5000

var tables = []sqldb.Table{sqldb.Records, sqldb.Inbox}

type sqlBackend struct {
	*sql.DB
	dialect sqlstore.Dialect
	names   sqldb.Names
	// version and durable are queries; durable gives 1 if a commit survives a crash.
	version, durable, durableFix string
}

func openPostgres(address string) (*sqlBackend, error) {
	config, err := pgx.ParseConfig(address)
	if err != nil {
		return nil, errBadURL
	}
	config.ConnectTimeout = cmp.Or(config.ConnectTimeout, serverTimeout)
	// PgBouncer in transaction mode keeps no prepared statements.
	config.DefaultQueryExecMode = pgx.QueryExecModeExec
	return &sqlBackend{
		DB: stdlib.OpenDB(*config), dialect: sqlstore.Postgres, version: "SHOW server_version",
		durable:    "SELECT (current_setting('fsync') = 'on' AND current_setting('synchronous_commit') <> 'off')::int",
		durableFix: "Turn fsync and synchronous_commit on.",
	}, nil
}

func openMySQL(address string) (*sqlBackend, error) {
	parsed, err := url.Parse(address)
	if err != nil {
		return nil, errBadURL
	}
	host := net.JoinHostPort(parsed.Hostname(), cmp.Or(parsed.Port(), "3306"))
	config, err := mysql.ParseDSN("tcp(" + host + ")" + cmp.Or(parsed.EscapedPath(), "/") + "?" + parsed.RawQuery)
	if err != nil {
		return nil, errBadURL
	}
	config.User, config.Logger, config.Timeout = parsed.User.Username(), &mysql.NopLogger{}, cmp.Or(config.Timeout, serverTimeout)
	config.Passwd, _ = parsed.User.Password()
	connector, err := mysql.NewConnector(config)
	if err != nil {
		return nil, errBadURL
	}
	return &sqlBackend{
		DB: sql.OpenDB(connector), dialect: sqlstore.MySQL, version: "SELECT VERSION()",
		durable: "SELECT @@innodb_flush_log_at_trx_commit = 1", durableFix: "Set innodb_flush_log_at_trx_commit to 1.",
	}, nil
}

func openSQLite(path string) (*sqlBackend, error) {
	path, _, _ = strings.Cut(path, "?")
	if _, err := os.Stat(path); err != nil { // opening would create it
		return nil, err
	}
	db, err := sql.Open("sqlite", path)
	return &sqlBackend{DB: db, dialect: sqlstore.SQLite, version: "SELECT sqlite_version()"}, err
}

// withNames points a database that has just been opened at the tables that the flags name.
func (a *app) withNames(b *sqlBackend, err error) (backend, error) {
	if err != nil {
		return nil, err
	}
	b.names = sqldb.Names{Schema: a.Schema, Prefix: a.TablePrefix}
	dialect, err := sqldb.DialectOf(string(b.dialect))
	if err == nil {
		err = b.names.Validate(dialect)
	}
	if err != nil {
		_ = b.Close()
		return nil, exit(exitUsage, "%v", err)
	}
	return b, nil
}

func (b *sqlBackend) records(ctx context.Context) (dedup.Store, error) {
	return sqlstore.New(ctx, b.DB, sqlstore.Config{Dialect: b.dialect, Schema: b.names.Schema, TablePrefix: b.names.Prefix, NoCreate: true, PurgeInterval: -1})
}

// open opens a table without creating or purging it.
func (b *sqlBackend) open(ctx context.Context, table sqldb.Table) (*sqldb.Handle, error) {
	ctx, cancel := context.WithTimeout(ctx, serverTimeout)
	defer cancel()
	return table.Open(ctx, b.DB, sqldb.Options{Dialect: string(b.dialect), Names: b.names, NoCreate: true, PurgeInterval: -1})
}

func (b *sqlBackend) scan(ctx context.Context, visit func(scopeStats)) error {
	var missing []error
	for _, table := range tables {
		t, err := b.open(ctx, table)
		if errors.Is(err, sqldb.ErrNoSchema) {
			missing = append(missing, err)
			continue
		}
		var key []byte
		for rows := sqlPage; err == nil && rows == sqlPage; {
			var size, left int64
			rows = 0
			err = sqldb.Retry(ctx, func() error {
				return t.Query("SELECT id, length(id) + length(data), expires_at - ", t.Now, " FROM ", t.Name, " WHERE id > ").Bytes(key).
					Add(fmt.Sprint(" ORDER BY id LIMIT ", sqlPage)).Each(ctx, b.DB, func() {
					rows++
					if left > 0 {
						id, _ := sqldb.DecodeID(key)
						visit(scopeStats{Store: b.names.Bare(table.Base), Namespace: id.Namespace, Scope: id.Scope, Keys: 1, Bytes: size})
					}
				}, &key, &size, &left)
			})
		}
		if err != nil {
			return err
		}
	}
	if len(missing) == len(tables) {
		return missing[0]
	}
	return nil
}

func (b *sqlBackend) check(ctx context.Context, r *report) {
	var version string
	err := b.QueryRowContext(ctx, b.version).Scan(&version)
	if !r.attempt("database connection", err, "Check --store: the address, the database, the user and the password.") {
		return
	}
	r.check("database version", true, version, "")
	if b.durable != "" {
		var durable int
		err := b.QueryRowContext(ctx, b.durable).Scan(&durable)
		r.check("database durability", err == nil && durable == 1, "whether commits survive a crash", b.durableFix)
	}
	found := false
	for _, table := range append(outboxdb.Definitions(string(b.dialect)), tables...) {
		if b.checkTable(ctx, table, r) {
			found = true
		}
	}
	if !found {
		r.check("schema", false, "no table of ours starts with "+b.names.Prefix, "Check --schema and --table-prefix. Start the service once, or run the SQL from sqlstore.Schema or inbox.Schema.")
	}
}
