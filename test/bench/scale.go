package main

import (
	"fmt"
	"strings"
	"time"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/inbox"
	"github.com/watermilldedup/watermill-dedup/dedup/sqlstore"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/internal/testenv/testdb"
)

const (
	few, many = 100_000, 10_000_000
	fewName   = "ours with 100,000 stored"
)

func (b *bench) scale() {
	for _, name := range []string{"PostgreSQL", "MariaDB"} {
		for _, work := range []string{"middleware", "batch inbox"} {
			b.compare(fmt.Sprintf("%s, %s, 256 callers, 10 million stored, purging", work, name), func(scope *testenv.Scope) (func() result, []side) {
				start := map[string]func(testenv.TB) *testdb.Server{"PostgreSQL": testdb.StartPostgres, "MariaDB": testdb.StartMariaDB}[name]
				return b.withRows(scope, start(scope), work == "middleware", many), []side{baseline(fewName, 0, b.withRows(scope, start(scope), work == "middleware", few))}
			})
		}
	}
}

// withRows returns a run on a table of n rows, spread evenly over the keys that
// the run will use. A tenth of them have expired, and are purged during runs only.
func (b *bench) withRows(scope *testenv.Scope, server *testdb.Server, records bool, n int) func() result {
	d := server.Create(scope)
	s := statements{d.Open(scope, 16), d.Dialect}
	table, schema, state := "dedup_inbox", must(inbox.Schema(d.Dialect)), ""
	if records {
		table, schema, state = "dedup_records", must(sqlstore.Schema(d.Dialect)), "0, 2, '', "
	}
	testdb.Exec(scope, s.db, strings.Split(strings.TrimSuffix(schema, ";\n"), ";")...)
	const namespaceAndScope = "0762696c6c696e67066f726465727324"
	id, numbers := `'\x`+namespaceAndScope+`'::bytea || (lpad(to_hex(seq * %d), 8, '0') || '-0000-0000-0000-000000000000')::bytea`, "generate_series(%d::bigint, %d) seq"
	if d.Dialect == sqlstore.MySQL {
		id, numbers = "CONCAT(x'"+namespaceAndScope+"', LOWER(LPAD(HEX(seq * %d), 8, '0')), '-0000-0000-0000-000000000000')", "seq_%d_to_%d"
	}
	for from := 0; from < n; from += few {
		testdb.Exec(scope, s.db, fmt.Sprintf("INSERT INTO %s SELECT "+id+", 1, %sCASE WHEN seq %% 10 = 0 THEN seq * 7919 %% 1000003 ELSE %d END, '' FROM "+numbers,
			table, (1<<32)/n, state, expiry(retention), from, from+few-1))
	}
	testdb.Exec(scope, s.db, createOrders, map[sqlstore.Dialect]string{sqlstore.Postgres: "VACUUM ANALYZE ", sqlstore.MySQL: "ANALYZE TABLE "}[d.Dialect]+table)

	return func() result {
		scope := &testenv.Scope{}
		defer scope.Close()
		if !records {
			return b.handle(256, 0, adapt(openInbox(scope, s, inbox.Config{PurgeInterval: 10 * time.Millisecond}).BatchHandler(insertOrders)))()
		}
		store := must(sqlstore.New(ctx, s.db, sqlstore.Config{Dialect: d.Dialect, PurgeInterval: 10 * time.Millisecond}))
		defer store.Close()
		return b.handle(256, 0, guarded(scope, backend{store: store}, dedup.Config{}))()
	}
}
