package main

import (
	"context"
	"database/sql"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/inbox"
	"github.com/watermilldedup/watermill-dedup/dedup/sqlstore"
	"github.com/watermilldedup/watermill-dedup/internal/testenv/testdb"
)

func TestNamedTablesThroughPgBouncer(t *testing.T) {
	t.Parallel()
	d, db := testdb.Pooled["PgBouncer"].Create(t)
	testdb.Exec(t, db, `CREATE SCHEMA "Shop"`)
	store, err := sqlstore.New(t.Context(), db, sqlstore.Config{Dialect: d.Dialect, Schema: "Shop", TablePrefix: "once_", PurgeInterval: -1})
	require.NoError(t, err)
	in, err := inbox.New(t.Context(), db, inbox.Config{Namespace: "n", Dialect: d.Dialect, Schema: "Shop", TablePrefix: "once_", PurgeInterval: -1})
	require.NoError(t, err)

	d.Params = "" // An operator's URL says nothing of a pooler.
	c := withStore(t, d.DSN())
	assert.Contains(t, c.run(exitNo, "doctor"), "--table-prefix")
	assert.Contains(t, c.run(exitUsage, "doctor", "--table-prefix", "Once_"), "lower-case")
	c.env = append(c.env, "DEDUP_SCHEMA=Shop", "DEDUP_TABLE_PREFIX=once_")
	for range 3 { // Each run meets whatever the one before left in the server's sessions.
		assert.Contains(t, c.run(0, "doctor"), "schema of once_inbox")
	}
	exerciseKeys(t, c, store)

	_, err = in.Do(t.Context(), dedup.Call{Key: "k"}, func(context.Context, *sql.Tx) ([]byte, error) { return nil, nil })
	require.NoError(t, err)
	assert.Contains(t, c.run(0, "stats"), "once_inbox")
	c.run(0, "key", "forget", "--inbox", "n", "", "k")
	c.run(exitNo, "key", "show", "--inbox", "n", "", "k")
}
