package redistest

import (
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/redisstore"
	"github.com/watermilldedup/watermill-dedup/dedup/storetest"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

// asDocumentedUser returns a client of servers. The test fails if they refuse it anything.
func asDocumentedUser(t *testing.T, options redis.UniversalOptions, servers ...*testenv.Redis) redis.UniversalClient {
	options.Username, options.Password, options.ClientName = testenv.RedisUser, testenv.RedisPassword, "billing"
	for _, server := range servers {
		server.AddDocumentedUser(t)
		options.Addrs = append(options.Addrs, server.Addr)
		t.Cleanup(func() { assert.Empty(t, server.Denials(t)) })
	}
	client := redis.NewUniversalClient(&options)
	t.Cleanup(func() { _ = client.Close() })
	return client
}

func TestDocumentedUser(t *testing.T) {
	t.Parallel()
	replicated := redisstore.Config{Replicas: 1, ReplicaTimeout: 3 * time.Second}
	for name, start := range map[string]func(testenv.TB) *testenv.Redis{"Redis": testenv.StartRedis, "Redis 6.2": testenv.StartOldestRedis} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			client := asDocumentedUser(t, redis.UniversalOptions{DB: 1}, start(t))
			require.NoError(t, client.Ping(t.Context()).Err())
			storetest.Run(t, redisstore.New(client, redisstore.Config{}))
			storetest.Run(t, redisstore.New(client, redisstore.Config{Compact: true}))
		})
	}
	t.Run("with a replica", func(t *testing.T) {
		t.Parallel()
		server := testenv.StartRedis(t)
		server.StartReplica(t)
		storetest.Run(t, redisstore.New(asDocumentedUser(t, redis.UniversalOptions{}, server), replicated))
	})
	t.Run("Cluster", func(t *testing.T) {
		t.Parallel()
		cluster, ctx := testenv.StartRedisCluster(t), t.Context()
		client := asDocumentedUser(t, redis.UniversalOptions{ReadOnly: true}, append(cluster.StartReplicas(t), cluster.Nodes...)...)
		t.Run("plain", func(t *testing.T) { storetest.Run(t, redisstore.New(client, redisstore.Config{})) })
		t.Run("with replicas", func(t *testing.T) { storetest.Run(t, redisstore.New(client, replicated)) })

		// While its slot migrates, a new key is reached only through ASKING.
		slot := cluster.Nodes[0].Admin.ClusterKeySlot(ctx, "dedup:n:s:a").Val()
		from, to := cluster.Nodes[slot*3/16384].Admin, cluster.Nodes[(slot*3/16384+1)%3].Admin
		require.NoError(t, to.Do(ctx, "cluster", "setslot", slot, "importing", from.ClusterMyID(ctx).Val()).Err())
		require.NoError(t, from.Do(ctx, "cluster", "setslot", slot, "migrating", to.ClusterMyID(ctx).Val()).Err())
		require.NoError(t, do(t, testenv.NewGuard(t, redisstore.New(client, redisstore.Config{}), dedup.Config{Namespace: "n"}), "a"))
	})
}
