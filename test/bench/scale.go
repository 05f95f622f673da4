package main

import (
	"fmt"
	"slices"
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
				return b.withRows(scope, start(scope), work == "middleware", many), []side{baseline(fewName, 0.6, b.withRows(scope, start(scope), work == "middleware", few))}
			})
		}
	}
}

// fill gives a table n rows, spread evenly over the keys that a run will use. A
// tenth of them have expired. The constants go between the stamp and the expiry.
func fill(scope *testenv.Scope, s statements, table, constants string, n int) {
	// Building an index afterwards is quicker than keeping it up, unless the rows live in it.
	const namespaceAndScope = "0762696c6c696e67066f726465727324"
	id := `'\x` + namespaceAndScope + `'::bytea || (lpad(to_hex(seq * %d), 8, '0') || '-0000-0000-0000-000000000000')::bytea`
	numbers := "(SELECT generate_series(0::bigint, %d) seq) numbers"
	before := []string{"ALTER TABLE {t} DROP CONSTRAINT {t}_pkey", "DROP INDEX {t}_expiry"}
	after := []string{"ALTER TABLE {t} ADD PRIMARY KEY (id)", "CREATE INDEX {t}_expiry ON {t} (expires_at)", "VACUUM ANALYZE {t}"}
	if s.dialect == sqlstore.MySQL {
		id = "CONCAT(x'" + namespaceAndScope + "', LOWER(LPAD(HEX(seq * %d), 8, '0')), '-0000-0000-0000-000000000000')"
		numbers = "seq_0_to_%d"
		before = []string{"DROP INDEX {t}_expiry ON {t}"}
		after = []string{"CREATE INDEX {t}_expiry ON {t} (expires_at)", "ANALYZE TABLE {t}"}
	}
	insert := fmt.Sprintf("INSERT INTO {t} SELECT "+id+", 1, %sCASE WHEN seq %% 10 = 0 THEN seq * 7919 %% 1000003 ELSE %d END, '' FROM "+numbers,
		(1<<32)/n, constants, expiry(retention), n-1)
	for _, statement := range slices.Concat(before, []string{insert}, after) {
		testdb.Exec(scope, s.db, strings.ReplaceAll(statement, "{t}", table))
	}
}

// withRows returns a run on a table of n rows, which is purged during runs only.
func (b *bench) withRows(scope *testenv.Scope, server *testdb.Server, records bool, n int) func() result {
	d := server.Create(scope)
	s := statements{d.Open(scope, 16), d.Dialect}
	table, schema, constants := "dedup_inbox", must(inbox.Schema(d.Dialect)), ""
	if records {
		table, schema, constants = "dedup_records", must(sqlstore.Schema(d.Dialect)), "0, 2, '', "
	}
	testdb.Exec(scope, s.db, strings.Split(strings.TrimSuffix(schema, ";\n"), ";")...)
	testdb.Exec(scope, s.db, createOrders)
	fill(scope, s, table, constants, n)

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
