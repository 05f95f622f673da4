package main

import (
	"context"
	"testing"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/redisstore"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

func TestEveryCommandWorksAsTheDocumentedRedisUser(t *testing.T) {
	t.Parallel()
	check := func(t *testing.T, scheme string, client redis.UniversalClient, servers ...*testenv.Redis) {
		for _, server := range servers {
			server.AddDocumentedUser(t)
			require.NoError(t, server.Admin.ConfigSet(t.Context(), "appendonly", "yes").Err())
		}
		guard := testenv.NewGuard(t, redisstore.New(client, redisstore.Config{}), dedup.Config{Namespace: "billing"})
		_, err := guard.Do(t.Context(), dedup.Call{Scope: "orders", Key: "1"}, func(context.Context) ([]byte, error) { return nil, nil })
		require.NoError(t, err)

		c := withStore(t, scheme+"://"+testenv.RedisUser+":"+testenv.RedisPassword+"@"+servers[0].Addr)
		assert.Contains(t, c.run(0, "doctor"), "version")
		assert.Contains(t, c.run(0, "stats"), "orders")
		assert.Contains(t, c.run(0, "key", "show", "billing", "orders", "1"), "done")
		c.run(0, "key", "forget", "billing", "orders", "1")
		c.run(exitNo, "key", "show", "billing", "orders", "1")
		for _, server := range servers {
			assert.Empty(t, server.Denials(t))
		}
	}
	for name, start := range map[string]func(testenv.TB) *testenv.Redis{"Redis": testenv.StartRedis, "Redis 6.2": testenv.StartOldestRedis} {
		t.Run(name, func(t *testing.T) {
			server := start(t)
			check(t, "redis", server.Client(t), server)
		})
	}
	t.Run("Cluster", func(t *testing.T) {
		cluster := testenv.StartRedisCluster(t)
		check(t, "redis+cluster", cluster.Client(t), cluster.Nodes...)
	})
}
