package main

import (
	"context"
	"fmt"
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
		c := withStore(t, scheme+"://"+testenv.RedisUser+":"+testenv.RedisPassword+"@"+servers[0].Addr)
		for i, store := range []string{"redis", "redis-compact"} {
			guard := testenv.NewGuard(t, redisstore.New(client, redisstore.Config{Compact: i == 1}), dedup.Config{Namespace: "billing"})
			for key := range 50 {
				_, err := guard.Do(t.Context(), dedup.Call{Scope: "orders", Key: fmt.Sprint(store, key)}, func(context.Context) ([]byte, error) { return nil, nil })
				require.NoError(t, err)
			}
			assert.Contains(t, c.run(0, "doctor"), "compact keys")
			assert.Regexp(t, `(?s)done.*(24h0m0s|23h59m)`, c.run(0, "key", "show", "billing", "orders", store+"1"))
			c.run(0, "key", "forget", "billing", "orders", store+"1")
			c.run(exitNo, "key", "show", "billing", "orders", store+"1")
			assert.Regexp(t, store+` +billing +orders +49 `, c.run(0, "stats"))
		}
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

func TestDoctorAsksForCompactsCommandsOnlyWhereItIsUsed(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedisWith(t, "redis-server", "--appendonly", "yes")
	server.AddDocumentedUser(t)
	require.NoError(t, server.Admin.ACLSetUser(t.Context(), testenv.RedisUser, "-getrange", "-setrange", "-time").Err())
	c := withStore(t, "redis://"+testenv.RedisUser+":"+testenv.RedisPassword+"@"+server.Addr)
	c.run(0, "doctor")

	guard := testenv.NewGuard(t, redisstore.New(server.Client(t), redisstore.Config{Compact: true}), dedup.Config{Namespace: "billing"})
	_, err := guard.Do(t.Context(), dedup.Call{Key: "1"}, func(context.Context) ([]byte, error) { return nil, nil })
	require.NoError(t, err)
	assert.Contains(t, c.run(exitNo, "doctor"), "without them, work is held")
}
