package sqltest

import (
	"context"
	"database/sql"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/inbox"
	"github.com/watermilldedup/watermill-dedup/dedup/sqlstore"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/internal/testenv/testdb"
)

func TestSchemaAndTablePrefix(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, db *sql.DB) {
		schema, qualifier := "", ""
		if d.Dialect != sqlstore.SQLite {
			schema = d.Name + "-Odd \"`'; name"
			quote := map[sqlstore.Dialect]string{sqlstore.Postgres: `"`, sqlstore.MySQL: "`"}[d.Dialect]
			quoted := quote + strings.ReplaceAll(schema, quote, quote+quote) + quote
			_, err := sqlstore.New(t.Context(), db, sqlstore.Config{Dialect: d.Dialect, Schema: schema})
			require.ErrorContains(t, err, "create its schema first")
			testdb.Exec(t, db, "CREATE SCHEMA "+quoted)
			qualifier = quoted + "."
		}

		// The inbox's tables come from a migration, and the store creates its own.
		config := inbox.Config{Dialect: d.Dialect, Schema: schema, TablePrefix: "shop_", NoCreate: true}
		migration, err := inbox.SchemaFor(config)
		require.NoError(t, err)
		testdb.Exec(t, db, strings.Split(migration, ";\n\n")...)
		in := newInbox(t, db, config)
		guard := testenv.NewGuard(t, newStore(t, db, sqlstore.Config{Dialect: d.Dialect, Schema: schema, TablePrefix: "shop_"}), dedup.Config{})
		for _, replayed := range []bool{false, true} {
			got, err := in.Do(t.Context(), dedup.Call{Key: "a"}, effecting("a", "ok", nil))
			require.NoError(t, err)
			assert.Equal(t, replayed, got.Replayed)
			got, err = guard.Do(t.Context(), dedup.Call{Key: "a"}, func(context.Context) ([]byte, error) { return nil, nil })
			require.NoError(t, err)
			assert.Equal(t, replayed, got.Replayed)
		}
		for table, rows := range map[string]int{"inbox": 1, "records": 1, "schema": 2} {
			assert.Equal(t, rows, testdb.Count(t, db, "SELECT count(*) FROM "+qualifier+"shop_"+table))
			_, err := db.Exec("SELECT 1 FROM dedup_" + table)
			assert.Error(t, err, "a table with the default name was created")
		}
	}, testdb.Plain, testdb.Pooled)
}

func TestBadNamesAreRefused(t *testing.T) {
	for _, test := range []struct {
		config sqlstore.Config
		want   string
	}{
		{sqlstore.Config{Dialect: sqlstore.Postgres, TablePrefix: "Shop_"}, "lower-case"},
		{sqlstore.Config{Dialect: sqlstore.MySQL, TablePrefix: "a; --"}, "lower-case"},
		{sqlstore.Config{Dialect: sqlstore.Postgres, TablePrefix: strings.Repeat("a", 33)}, "at most 32"},
		{sqlstore.Config{Dialect: sqlstore.Postgres, Schema: strings.Repeat("a", 64)}, "longer than 63"},
		{sqlstore.Config{Dialect: sqlstore.Postgres, Schema: "shop\r\n"}, "unprintable"},
		{sqlstore.Config{Dialect: sqlstore.Postgres, Schema: "\ufeffshop"}, "unprintable"},
		{sqlstore.Config{Dialect: sqlstore.SQLite, Schema: "shop"}, "no schemas"},
	} {
		_, err := sqlstore.SchemaFor(test.config)
		assert.ErrorContains(t, err, test.want)
	}
}

func TestHandlerMayChangeTheDefaultSchema(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, db *sql.DB) {
		in, tenant := newInbox(t, db, inbox.Config{Dialect: d.Dialect}), d.Name+"_tenant"
		testdb.Exec(t, db, "CREATE SCHEMA "+tenant, "CREATE TABLE "+tenant+".effects (name VARCHAR(100))")
		change := map[sqlstore.Dialect]string{sqlstore.Postgres: "SET LOCAL search_path = ", sqlstore.MySQL: "USE "}[d.Dialect]
		for _, replayed := range []bool{false, true} {
			got, err := in.Do(t.Context(), dedup.Call{Key: "a"}, func(_ context.Context, tx *sql.Tx) ([]byte, error) {
				if _, err := tx.Exec(change + tenant); err != nil {
					return nil, err
				}
				return []byte("ok"), effect(tx, "a")
			})
			require.NoError(t, err)
			assert.Equal(t, dedup.Result{Data: []byte("ok"), Replayed: replayed}, got)
		}
		assert.Equal(t, 1, testdb.Count(t, db, "SELECT count(*) FROM "+tenant+".effects"))
	}, testdb.Servers, testdb.Pooled)
}
