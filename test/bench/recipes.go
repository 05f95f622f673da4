package main

import (
	"context"
	"database/sql"
	"errors"
	"math/rand/v2"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/watermilldedup/watermill-dedup/dedup/sqlstore"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/internal/testenv/testdb"
)

// The baselines' records live as long as ours.
const (
	lease     = 30 * time.Second
	retention = 24 * time.Hour
	prefix    = "dedup:billing:orders:"
)

var ctx = context.Background()

// recipe is what people write by hand on a store: one command for each step.
type recipe interface {
	claim(key, owner string) bool
	complete(key, owner string, value []byte) // only if the claim is still owner's
	put(key string, value []byte)
	get(key string) []byte
	take(key string) bool
}

func newOwner() string { return strconv.FormatUint(rand.Uint64(), 36) }

// lossy is a Deduplicator's repository: it marks a key and never releases it.
type lossy struct{ recipe }

func (l lossy) IsDuplicate(_ context.Context, key string) (bool, error) {
	return !l.claim(key, "1"), nil
}

type redisRecipe struct{ client redis.UniversalClient }

var completeScript = redis.NewScript(`if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('SET', KEYS[1], ARGV[2], 'PX', ARGV[3]) end return 1`)

func (r redisRecipe) claim(key, owner string) bool {
	return must(r.client.SetNX(ctx, prefix+key, owner, lease).Result())
}

func (r redisRecipe) complete(key, owner string, value []byte) {
	check(completeScript.Run(ctx, r.client, []string{prefix + key}, owner, value, retention.Milliseconds()).Err())
}

func (r redisRecipe) put(key string, value []byte) {
	check(r.client.Set(ctx, prefix+key, value, retention).Err())
}
func (r redisRecipe) get(key string) []byte { return must(r.client.Get(ctx, prefix+key).Bytes()) }
func (r redisRecipe) take(key string) bool  { return must(r.client.Del(ctx, prefix+key).Result()) == 1 }

// mapRecipe never expires anything.
type mapRecipe struct {
	sync.Mutex
	values map[string][]byte
}

func (m *mapRecipe) claim(key, _ string) bool {
	m.Lock()
	defer m.Unlock()
	_, taken := m.values[key]
	if !taken {
		m.values[key] = nil
	}
	return !taken
}

func (m *mapRecipe) complete(key, _ string, value []byte) { m.put(key, value) }

func (m *mapRecipe) put(key string, value []byte) {
	m.Lock()
	defer m.Unlock()
	m.values[key] = value
}

func (m *mapRecipe) get(key string) []byte {
	m.Lock()
	defer m.Unlock()
	return m.values[key]
}

func (m *mapRecipe) take(key string) bool {
	m.Lock()
	defer m.Unlock()
	_, found := m.values[key]
	delete(m.values, key)
	return found
}

// statements is a pool with prepared statements, written with ? for every dialect.
type statements struct {
	db      *sql.DB
	dialect sqlstore.Dialect
}

func (s statements) prepare(query string) *sql.Stmt {
	if s.dialect == sqlstore.MySQL && strings.HasSuffix(query, " ON CONFLICT DO NOTHING") {
		query = strings.Replace(strings.TrimSuffix(query, " ON CONFLICT DO NOTHING"), "INSERT", "INSERT IGNORE", 1)
	}
	for n := 1; s.dialect == sqlstore.Postgres && strings.Contains(query, "?"); n++ {
		query = strings.Replace(query, "?", "$"+strconv.Itoa(n), 1)
	}
	return must(s.db.Prepare(query))
}

func changedOne(result sql.Result, err error) bool {
	return must(must(result, err).RowsAffected()) == 1
}

type sqlRecipe struct{ insert, update, query, remove *sql.Stmt }

func createRecipeTable(scope *testenv.Scope, d testdb.Database, db *sql.DB) {
	blob := map[sqlstore.Dialect]string{sqlstore.Postgres: "BYTEA", sqlstore.MySQL: "MEDIUMBLOB", sqlstore.SQLite: "BLOB"}[d.Dialect]
	testdb.Exec(scope, db, "CREATE TABLE recipe (id VARCHAR(100) PRIMARY KEY, owner VARCHAR(16), expires BIGINT, value "+blob+")",
		"CREATE INDEX recipe_expiry ON recipe (expires)")
}

func newSQLRecipe(s statements) sqlRecipe {
	return sqlRecipe{
		s.prepare("INSERT INTO recipe VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING"),
		s.prepare("UPDATE recipe SET expires = ?, value = ? WHERE id = ? AND owner = ?"),
		s.prepare("SELECT value FROM recipe WHERE id = ?"),
		s.prepare("DELETE FROM recipe WHERE id = ?"),
	}
}

func expiry(ttl time.Duration) int64 { return time.Now().Add(ttl).UnixMilli() }

func (r sqlRecipe) claim(key, owner string) bool {
	return changedOne(r.insert.Exec(prefix+key, owner, expiry(lease), nil))
}

func (r sqlRecipe) complete(key, owner string, value []byte) {
	must(r.update.Exec(expiry(retention), value, prefix+key, owner))
}

func (r sqlRecipe) put(key string, value []byte) {
	must(r.insert.Exec(prefix+key, "", expiry(retention), value))
}

func (r sqlRecipe) get(key string) (value []byte) {
	if err := r.query.QueryRow(prefix + key).Scan(&value); !errors.Is(err, sql.ErrNoRows) {
		check(err)
	}
	return value
}

func (r sqlRecipe) take(key string) bool { return changedOne(r.remove.Exec(prefix + key)) }
