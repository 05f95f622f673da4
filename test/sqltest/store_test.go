package sqltest

import (
	"context"
	"database/sql"
	"fmt"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/inbox"
	"github.com/watermilldedup/watermill-dedup/dedup/sqlstore"
	"github.com/watermilldedup/watermill-dedup/dedup/storetest"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/internal/testenv/testdb"
	"github.com/watermilldedup/watermill-dedup/test/history"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func newStore(t *testing.T, db *sql.DB, config sqlstore.Config) *sqlstore.Store {
	store, err := sqlstore.New(t.Context(), db, config)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, store.Close()) })
	return store
}

func TestStoreConformance(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, db *sql.DB) {
		store := newStore(t, db, sqlstore.Config{Dialect: d.Dialect})
		storetest.Run(t, store)
		history.Check(t, store, nil)
	}, testdb.Plain, testdb.Unusual, testdb.Pooled)
}

// throughProxy opens d again, behind a proxy.
func throughProxy(t *testing.T, d testdb.Database) (*sql.DB, *testenv.Proxy) {
	proxy := testenv.StartProxy(t, d.Addr)
	d.Addr = proxy.Addr
	return d.Open(t, 8), proxy
}

func TestStoreIsLinearizableWhenRepliesAreLost(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, _ *sql.DB) {
		db, proxy := throughProxy(t, d)
		history.Check(t, newStore(t, db, sqlstore.Config{Dialect: d.Dialect}), func() { proxy.LoseReply(func([]byte) bool { return true }) })
	}, testdb.Servers)
}

func TestBatchTakesFewStatements(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, _ *sql.DB) {
		db, proxy := throughProxy(t, d)
		store := newStore(t, db, sqlstore.Config{Dialect: d.Dialect, PurgeInterval: -1})
		ops := make([]dedup.Op, 100)
		for i := range ops {
			ops[i] = dedup.Op{Verb: dedup.Claim, ID: dedup.ID{Key: fmt.Sprint(i)}, Owner: dedup.Owner{1}, TTL: time.Hour}
		}
		proxy.Writes.Store(0)
		replies, err := store.Apply(t.Context(), ops)
		require.NoError(t, err)
		assert.True(t, replies[99].Applied)
		assert.LessOrEqual(t, proxy.Writes.Load(), int64(6))
	}, testdb.Servers)
}

func TestReplicasStartTogether(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, _ *sql.DB) {
		var wg sync.WaitGroup
		for range 8 {
			db := d.Open(t, 2)
			wg.Go(func() {
				if store, err := sqlstore.New(t.Context(), db, sqlstore.Config{Dialect: d.Dialect}); assert.NoError(t, err) {
					assert.NoError(t, store.Close())
				}
				if in, err := inbox.New(t.Context(), db, inbox.Config{Namespace: "n", Dialect: d.Dialect}); assert.NoError(t, err) {
					assert.NoError(t, in.Close())
				}
			})
		}
		wg.Wait()
	}, testdb.Plain)
}

// The files in testdata are what users' databases hold, and must stay readable.
func TestGoldenSchemaAndRows(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, db *sql.DB) {
		_, err := sqlstore.New(t.Context(), db, sqlstore.Config{Dialect: d.Dialect, NoCreate: true})
		require.ErrorContains(t, err, "run the SQL that Schema returns")

		golden, err := os.ReadFile("testdata/v1." + string(d.Dialect) + ".sql")
		require.NoError(t, err)
		storeSchema, err := sqlstore.Schema(d.Dialect)
		require.NoError(t, err)
		inboxSchema, err := inbox.Schema(d.Dialect)
		require.NoError(t, err)
		assert.Equal(t, string(golden), storeSchema+"\n"+inboxSchema)
		testdb.Exec(t, db, strings.Split(strings.TrimSuffix(string(golden), ";\n"), ";")...)

		bytes := map[bool]string{true: `'\x%s'`, false: "x'%s'"}[d.Dialect == sqlstore.Postgres]
		id, owner, data := fmt.Sprintf(bytes, "016e0173016b"), fmt.Sprintf(bytes, strings.Repeat("ab", 16)), fmt.Sprintf(bytes, "01016f6b")
		testdb.Exec(t, db,
			"INSERT INTO dedup_records VALUES ("+id+", 7, 0, 2, "+owner+", 4102444800000, "+data+")",
			"INSERT INTO dedup_inbox VALUES ("+id+", 7, 4102444800000, "+data+")")

		want, call := dedup.Result{Data: []byte("ok"), Replayed: true}, dedup.Call{Scope: "s", Key: "k"}
		guard := testenv.NewGuard(t, newStore(t, db, sqlstore.Config{Dialect: d.Dialect, NoCreate: true}), dedup.Config{Namespace: "n"})
		got, err := guard.Do(t.Context(), call, nil)
		require.NoError(t, err)
		assert.Equal(t, want, got)
		status, err := guard.Inspect(t.Context(), "s", "k")
		require.NoError(t, err)
		assert.WithinDuration(t, time.UnixMilli(4102444800000), time.Now().Add(status.TTL), time.Minute)
		got, err = newInbox(t, db, inbox.Config{Dialect: d.Dialect, NoCreate: true}).Do(t.Context(), call, nil)
		require.NoError(t, err)
		assert.Equal(t, want, got)

		testdb.Exec(t, db, "UPDATE dedup_schema SET version = 2")
		_, err = sqlstore.New(t.Context(), db, sqlstore.Config{Dialect: d.Dialect})
		require.ErrorContains(t, err, "upgrade the program")
	}, testdb.Plain)
}

// Several replicas purge while the same keys are claimed anew.
func TestPurgeTakesOnlyExpiredRows(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, db *sql.DB) {
		var log testenv.Log
		store := newStore(t, db, sqlstore.Config{Dialect: d.Dialect, PurgeInterval: -1})
		claim := func(from, to int, ttl time.Duration) {
			var ops []dedup.Op
			for i := from; i < to; i++ {
				ops = append(ops, dedup.Op{Verb: dedup.Claim, ID: dedup.ID{Key: fmt.Sprint(i)}, Owner: dedup.Owner{1}, TTL: ttl})
			}
			replies, err := store.Apply(t.Context(), ops)
			require.NoError(t, err)
			require.Equal(t, dedup.Reply{Applied: true}, replies[0])
		}
		claim(0, 2100, time.Millisecond)
		for range 3 {
			newStore(t, db, sqlstore.Config{Dialect: d.Dialect, PurgeInterval: 50 * time.Millisecond, Logger: log.Logger()})
		}
		for i := 0; i < 500; i += 50 {
			claim(i, i+50, time.Hour)
		}
		in := newInbox(t, db, inbox.Config{Dialect: d.Dialect, PurgeInterval: 50 * time.Millisecond})
		for _, retention := range []time.Duration{time.Millisecond, time.Hour} {
			_, err := in.Do(t.Context(), dedup.Call{Key: retention.String(), Retention: retention}, func(context.Context, *sql.Tx) ([]byte, error) { return nil, nil })
			require.NoError(t, err)
		}

		testenv.Await(t, time.Minute, "the purge", func() error {
			var records, markers int
			err := db.QueryRow("SELECT (SELECT count(*) FROM dedup_records), (SELECT count(*) FROM dedup_inbox)").Scan(&records, &markers)
			if records != 500 || markers != 1 {
				return fmt.Errorf("%d records and %d markers are left: %w", records, markers, err)
			}
			return nil
		})
		assert.Empty(t, log.String())
	}, testdb.Plain)
}

func TestBadSettingsAreNamed(t *testing.T) {
	d, db := testdb.Plain["SQLite"].Create(t)
	_, err := sqlstore.New(t.Context(), db, sqlstore.Config{})
	require.ErrorContains(t, err, "sqlstore.Postgres")
	_, err = sqlstore.New(t.Context(), nil, sqlstore.Config{Dialect: d.Dialect})
	require.ErrorContains(t, err, "database is nil")
	_, err = inbox.New(t.Context(), db, inbox.Config{Dialect: d.Dialect})
	require.ErrorContains(t, err, "Namespace")
	_, err = inbox.New(t.Context(), db, inbox.Config{Namespace: "n", Dialect: d.Dialect, Retention: -1})
	require.ErrorContains(t, err, "Retention")
}
