package main

import (
	"database/sql"
	"encoding/json"
	"os"
	"path"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/dedup/sqlstore"
	"github.com/watermilldedup/watermill-dedup/internal/outboxdb"
	"github.com/watermilldedup/watermill-dedup/internal/sqldb"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/internal/testenv/testdb"
)

// faults runs doctor, which must have findings, and returns them by check.
func (c ctl) faults(args ...string) map[string]finding {
	c.t.Helper()
	var all []finding
	require.NoError(c.t, json.Unmarshal([]byte(c.run(exitNo, append([]string{"doctor", "--json"}, args...)...)), &all))
	faults := map[string]finding{}
	for _, f := range all {
		if !f.OK {
			faults[f.Check] = f
		}
	}
	return faults
}

func TestDoctorTriesRedis(t *testing.T) {
	t.Parallel()
	for name, start := range map[string]func(testenv.TB) *testenv.Redis{"Redis": testenv.StartRedis, "Redis 6.2": testenv.StartOldestRedis} {
		t.Run(name, func(t *testing.T) {
			server := start(t)
			server.AddDocumentedUser(t)
			require.NoError(t, server.Admin.ConfigSet(t.Context(), "appendonly", "yes").Err())
			c := withStore(t, "redis://"+testenv.RedisUser+":"+testenv.RedisPassword+"@"+server.Addr)
			writes := "Redis :" + testenv.Port(server.Addr) + " writes"
			c.run(0, "doctor") // This also leaves the script in the server, which hides a missing EVAL from the store.
			for _, command := range []string{"eval", "evalsha", "set", "get", "del", "pexpire", "pttl"} {
				require.NoError(t, server.Admin.Do(t.Context(), "acl", "setuser", testenv.RedisUser, "-"+command).Err())
				assert.Contains(t, c.faults()[writes].Fix, "ACL SETUSER", command)
				assert.Zero(t, server.Admin.DBSize(t.Context()).Val(), command)
				server.AddDocumentedUser(t)
			}
			assert.Contains(t, c.faults("--prefix", "other")[writes].Fix, "~PREFIX:*")
			c.run(0, "doctor")
			assert.Zero(t, server.Admin.DBSize(t.Context()).Val())

			require.NoError(t, server.Admin.Do(t.Context(), "replicaof", "127.0.0.1", testenv.Port(testenv.StartRedis(t).Addr)).Err())
			assert.Contains(t, c.faults()[writes].Fix, "primary")
		})
	}
}

func TestDoctorTriesEveryMasterOfACluster(t *testing.T) {
	t.Parallel()
	cluster := testenv.StartRedisCluster(t)
	last := cluster.Nodes[len(cluster.Nodes)-1]
	require.NoError(t, last.Admin.Do(t.Context(), "acl", "setuser", "default", "-eval").Err())
	faults := withStore(t, "redis+cluster://"+cluster.Nodes[0].Addr).faults()
	for _, node := range cluster.Nodes {
		_, failed := faults["Redis :"+testenv.Port(node.Addr)+" writes"]
		assert.Equal(t, node == last, failed)
		assert.Zero(t, node.Admin.DBSize(t.Context()).Val())
	}
}

func TestDoctorTriesEveryTable(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, db *sql.DB) {
		var names []string
		for _, table := range append(outboxdb.Definitions(string(d.Dialect)), tables...) {
			handle, err := table.Open(t.Context(), db, sqldb.Options{Dialect: string(d.Dialect), PurgeInterval: -1})
			require.NoError(t, err)
			handle.Close()
			names = append(names, "dedup_"+table.Base)
		}
		switch path.Base(t.Name()) {
		case "SQLite":
			tryReadOnlyFile(t, d, names)
		case "PgBouncer": // The pooler knows one user.
			withStore(t, d.DSN()).run(0, "doctor")
		case "MariaDB": // This server has no users.
			address := "mysql://root@" + d.Addr + "/" + d.Name
			withStore(t, address).run(0, "doctor")
			withStore(t, address+"?tx_read_only=1").failsEach(names, "primary")
		default:
			tryRights(t, d, db, names)
		}
	}, testdb.Plain, map[string]testdb.Variant{"PgBouncer": testdb.Pooled["PgBouncer"]})
}

func tryReadOnlyFile(t *testing.T, d testdb.Database, names []string) {
	file, _, _ := strings.Cut(d.DSN(), "?")
	before, err := os.ReadFile(file)
	require.NoError(t, err)
	c := withStore(t, "sqlite:"+file)
	c.run(0, "doctor")
	after, err := os.ReadFile(file)
	require.NoError(t, err)
	require.Equal(t, before, after)

	// Permissions do not stop root. SQLite also only reads a file of a later write version.
	const writeVersion = 18
	after[writeVersion] = 3
	require.NoError(t, os.WriteFile(file, after, 0o600))
	c.failsEach(names, "write to the file")
}

func tryRights(t *testing.T, d testdb.Database, db *sql.DB, names []string) {
	user := "user_" + d.Name
	grantee, address := user, strings.Replace(d.DSN(), "root@", user+"@", 1)
	if d.Dialect == sqlstore.MySQL {
		grantee, address = user+"@'127.0.0.1'", "mysql://"+user+"@"+d.Addr+"/"+d.Name
	}
	c := withStore(t, address)
	testdb.Exec(t, db, "CREATE USER "+grantee, "GRANT SELECT ON dedup_schema TO "+grantee)
	assert.Contains(t, c.faults()["schema of dedup_inbox"].Fix, "GRANT SELECT")
	for _, name := range names {
		testdb.Exec(t, db, "GRANT SELECT, INSERT, UPDATE, DELETE ON "+name+" TO "+grantee)
	}
	for _, right := range []string{"INSERT", "UPDATE", "DELETE"} {
		for _, name := range names {
			testdb.Exec(t, db, "REVOKE "+right+" ON "+name+" FROM "+grantee)
		}
		faults := c.faults()
		for _, name := range names {
			if name == "dedup_outbox" && right == "UPDATE" {
				assert.NotContains(t, faults, "writes to "+name, "events are never updated")
				continue
			}
			assert.Regexp(t, "GRANT .*"+right+".*"+name, faults["writes to "+name].Fix)
			testdb.Exec(t, db, "GRANT "+right+" ON "+name+" TO "+grantee)
		}
	}
	c.run(0, "doctor")

	for _, name := range names {
		assert.Zero(t, testdb.Count(t, db, "SELECT count(*) FROM "+name))
	}
	testdb.Exec(t, db, "INSERT INTO dedup_outbox (topic, stamp, added_at, size, id, data) VALUES ('t', 1, 0, 0, 'i', 'd')")
	assert.Equal(t, 1, testdb.Count(t, db, "SELECT seq FROM dedup_outbox"), "the counter has not moved")

	// Other tests share the server, so only this user's sessions are made read-only.
	if d.Dialect == sqlstore.Postgres {
		testdb.Exec(t, db, "ALTER USER "+user+" SET default_transaction_read_only = on")
	} else {
		c = withStore(t, address+"?transaction_read_only=1")
	}
	c.failsEach(names, "primary")
}

// failsEach checks that doctor cannot write to any of the tables, and gives that cure.
func (c ctl) failsEach(tables []string, cure string) {
	c.t.Helper()
	faults := c.faults()
	for _, name := range tables {
		assert.Contains(c.t, faults["writes to "+name].Fix, cure)
	}
}
