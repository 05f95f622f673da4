package main

import (
	"math"

	"github.com/redis/go-redis/v9"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/memstore"
	"github.com/watermilldedup/watermill-dedup/dedup/redisstore"
	"github.com/watermilldedup/watermill-dedup/dedup/sqlstore"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/internal/testenv/testdb"
)

// backend is a new, empty store, and the recipe on the same server with each of
// the pool sizes that may suit it best. Ours always has its defaults.
type backend struct {
	store   dedup.Store
	recipes []recipe
}

type kind struct {
	name string
	open func(*testenv.Scope) backend
}

var (
	memory  = kind{"memory", openMemory}
	single  = kind{"Redis", func(scope *testenv.Scope) backend { return openRedis(scope, testenv.StartRedis(scope).Addr) }}
	distant = kind{"Redis 1 ms away", func(scope *testenv.Scope) backend {
		return openRedis(scope, behindSlowLink(scope, testenv.StartRedis(scope).Addr))
	}}
	cluster  = kind{"Redis Cluster", openCluster}
	postgres = sqlKind("PostgreSQL", testdb.Postgres)
	mariadb  = sqlKind("MariaDB", testdb.MariaDB)
	// others is every store but a single Redis, which has rows of its own.
	others = []kind{cluster, postgres, mariadb, sqlKind("MySQL", testdb.MySQL), sqlKind("SQLite", testdb.SQLite), memory}
)

func (b backend) guard(scope *testenv.Scope, config dedup.Config) *dedup.Guard {
	config.Namespace = "billing"
	guard := must(dedup.New(b.store, config))
	scope.Cleanup(func() { check(guard.Close()) })
	return guard
}

// tuned returns a run for each of the recipe's pool sizes.
func (b backend) tuned(run func(recipe) func() result) (runs []func() result) {
	for _, r := range b.recipes {
		runs = append(runs, run(r))
	}
	return runs
}

func openMemory(*testenv.Scope) backend {
	return backend{memstore.New(memstore.Config{MaxKeys: math.MaxInt, MaxBytes: math.MaxInt}), []recipe{&mapRecipe{values: map[string][]byte{}}}}
}

func openClients(scope *testenv.Scope, connect func(pool int) redis.UniversalClient) (b backend) {
	for _, pool := range []int{0, 64, 256} {
		client := connect(pool)
		scope.Cleanup(func() { _ = client.Close() })
		b.recipes = append(b.recipes, redisRecipe{client})
		if pool == 0 {
			b.store = redisstore.New(client, redisstore.Config{})
		}
	}
	return b
}

func openRedis(scope *testenv.Scope, addr string) backend {
	return openClients(scope, func(pool int) redis.UniversalClient {
		return redis.NewClient(&redis.Options{Addr: addr, PoolSize: pool})
	})
}

func openCluster(scope *testenv.Scope) backend {
	addr := testenv.StartRedisCluster(scope).Nodes[0].Addr
	return openClients(scope, func(pool int) redis.UniversalClient {
		return redis.NewClusterClient(&redis.ClusterOptions{Addrs: []string{addr}, PoolSize: pool})
	})
}

// newDatabase returns an empty database, and the pool sizes worth trying on it.
func newDatabase(scope *testenv.Scope, server *testdb.Server) (testdb.Database, []int) {
	d := server.Create(scope)
	if d.Dialect == sqlstore.SQLite {
		d.Params = "_pragma=journal_mode(WAL)&_pragma=busy_timeout(5000)"
		return d, []int{1}
	}
	return d, []int{16, 64}
}

func sqlKind(name string, server func() *testdb.Server) kind {
	return kind{name, func(scope *testenv.Scope) (b backend) {
		d, pools := newDatabase(scope, server())
		db := d.Open(scope, pools[0])
		store := must(sqlstore.New(ctx, db, sqlstore.Config{Dialect: d.Dialect}))
		scope.Cleanup(func() { check(store.Close()) })
		createRecipeTable(scope, d, db)
		for _, pool := range pools {
			b.recipes = append(b.recipes, newSQLRecipe(statements{d.Open(scope, pool), d.Dialect}))
		}
		b.store = store
		return b
	}}
}
