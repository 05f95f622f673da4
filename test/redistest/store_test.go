package redistest

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/redisstore"
	"github.com/watermilldedup/watermill-dedup/dedup/storetest"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/test/history"
)

func nothing(context.Context) ([]byte, error) { return nil, nil }

func do(t *testing.T, guard *testenv.Guard, key string) error {
	_, err := guard.Do(t.Context(), dedup.Call{Scope: "s", Key: key}, nothing)
	return err
}

// likeAShardingProxy returns a client of two servers, which sends a script to its first key's.
func likeAShardingProxy(t *testing.T, start func(testenv.TB) *testenv.Redis) redis.UniversalClient {
	return hidden{newRing(t, &redis.RingOptions{Addrs: map[string]string{"a": start(t).Addr, "b": start(t).Addr}})}
}

func TestConformance(t *testing.T) {
	t.Parallel()
	for name, start := range map[string]func(*testing.T) (redis.UniversalClient, redisstore.Config){
		"Redis": func(t *testing.T) (redis.UniversalClient, redisstore.Config) {
			return testenv.StartRedis(t).Client(t), redisstore.Config{}
		},
		"Redis 6.2": func(t *testing.T) (redis.UniversalClient, redisstore.Config) {
			return testenv.StartOldestRedis(t).Client(t), redisstore.Config{}
		},
		"AsyncAutoPipeline": func(t *testing.T) (redis.UniversalClient, redisstore.Config) {
			return asyncClient(t, testenv.StartRedis(t).Client(t)), redisstore.Config{}
		},
		"Valkey": func(t *testing.T) (redis.UniversalClient, redisstore.Config) {
			return testenv.StartRedisWith(t, "valkey-server").Client(t), redisstore.Config{}
		},
		"Cluster": func(t *testing.T) (redis.UniversalClient, redisstore.Config) {
			return testenv.StartRedisCluster(t).Client(t), redisstore.Config{}
		},
		"Cluster with replicas": func(t *testing.T) (redis.UniversalClient, redisstore.Config) {
			cluster := testenv.StartRedisCluster(t)
			cluster.StartReplicas(t)
			return cluster.Client(t), redisstore.Config{Replicas: 1, ReplicaTimeout: 3 * time.Second}
		},
		"Sentinel": func(t *testing.T) (redis.UniversalClient, redisstore.Config) {
			return testenv.StartRedisSentinel(t).Client(t), redisstore.Config{Replicas: 1, ReplicaTimeout: 3 * time.Second}
		},
		"a cluster behind one address": func(t *testing.T) (redis.UniversalClient, redisstore.Config) {
			node := testenv.StartRedisNode(t)
			require.NoError(t, node.Admin.ClusterAddSlotsRange(t.Context(), 0, 16383).Err())
			testenv.Await(t, time.Minute, "the node", func() error { return node.Admin.Set(t.Context(), "k", 1, 0).Err() })
			return node.Client(t), redisstore.Config{}
		},
		"shards behind one address": func(t *testing.T) (redis.UniversalClient, redisstore.Config) {
			return likeAShardingProxy(t, testenv.StartRedis), redisstore.Config{}
		},
		"Redis 6.2 shards behind one address": func(t *testing.T) (redis.UniversalClient, redisstore.Config) {
			return likeAShardingProxy(t, testenv.StartOldestRedis), redisstore.Config{}
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			client, config := start(t)
			for _, config.Compact = range []bool{false, true} {
				store := redisstore.New(client, config)
				t.Run(fmt.Sprint("compact ", config.Compact), func(t *testing.T) {
					t.Parallel()
					storetest.Run(t, store)
					history.Check(t, store, nil)
				})
			}
		})
	}
}

func TestLinearizableUnderFaults(t *testing.T) {
	for name, start := range map[string]func(testenv.TB) *testenv.Redis{"Redis": testenv.StartRedis, "Redis 6.2": testenv.StartOldestRedis} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			server := start(t)
			for _, config := range []redisstore.Config{{}, compact} {
				proxy := testenv.StartProxy(t, server.Addr)
				client := redis.NewClient(&redis.Options{Addr: proxy.Addr, MaxRetries: -1})
				t.Cleanup(func() { _ = client.Close() })
				history.Check(t, redisstore.New(client, config), func() {
					server.Admin.ScriptFlush(t.Context())
					proxy.LoseReply(func([]byte) bool { return true })
				})
			}
		})
	}
}

func TestOneRoundTripEach(t *testing.T) { assertOneRoundTripEach(t, testenv.StartRedis(t)) }

func assertOneRoundTripEach(t *testing.T, server *testenv.Redis) {
	proxy := testenv.StartProxy(t, server.Addr)
	store := redisstore.New(testenv.RedisClient(t, proxy.Addr), redisstore.Config{})
	guard := testenv.NewGuard(t, store, dedup.Config{})
	require.NoError(t, do(t, guard, "warm-up"))
	for _, want := range []int64{2, 1} { // claim and complete, then a duplicate
		proxy.Writes.Store(0)
		require.NoError(t, do(t, guard, "a"))
		assert.Equal(t, want, proxy.Writes.Load())
	}
}

func TestClusterBatchIsOnePipelineForEachServer(t *testing.T) {
	t.Parallel()
	cluster := testenv.StartRedisCluster(t)
	store := redisstore.New(cluster.Client(t), redisstore.Config{})
	reads := func() (n int) {
		for _, node := range cluster.Nodes {
			var count int
			_, err := fmt.Sscan(node.Admin.InfoMap(t.Context(), "stats").Item("Stats", "total_reads_processed"), &count)
			require.NoError(t, err)
			n += count
		}
		return n
	}
	ops := make([]dedup.Op, 300)
	for _, verb := range []dedup.Verb{dedup.Read, dedup.Claim, dedup.Complete} {
		for i := range ops {
			ops[i] = dedup.Op{Verb: verb, ID: dedup.ID{Namespace: "n", Key: fmt.Sprint(i)}, Owner: dedup.Owner{1}, TTL: time.Hour}
		}
		before := reads()
		replies, err := store.Apply(t.Context(), ops)
		require.NoError(t, err)
		if verb != dedup.Read { // which only connects and loads the script
			assert.Less(t, reads()-before, 30)
			assert.True(t, replies[299].Applied)
		}
	}
}

// A replica runs the scripts of a ReadOnly client, so no MOVED tells it of a failover.
func TestReadOnlyClusterClientFollowsAFailover(t *testing.T) {
	t.Parallel()
	cluster, ctx := testenv.StartRedisCluster(t), t.Context()
	heir, key := cluster.StartReplicas(t)[0], neighbours(1)[0] // It is in the first slot.
	client := redis.NewClusterClient(&redis.ClusterOptions{Addrs: []string{cluster.Nodes[0].Addr}, ReadOnly: true, ClusterStateReloadInterval: time.Hour})
	defer client.Close()
	store := redisstore.New(client, redisstore.Config{})
	applyAll(t, store, dedup.Claim, time.Hour, key)

	// A takeover needs no election, which a young cluster can fail, but it does not wait for the claim.
	testenv.AwaitCount(t, "the claim on the replica", 1, func() int { return int(heir.Admin.DBSize(ctx).Val()) })
	testenv.Await(t, time.Minute, "the failover", func() error {
		if cluster.Nodes[0].Admin.InfoMap(ctx, "replication").Item("Replication", "master_link_status") == "up" {
			return nil
		}
		return errors.Join(errors.New("the old master follows nobody"), heir.Admin.Do(ctx, "cluster", "failover", "takeover").Err())
	})
	testenv.Await(t, 20*time.Second, "a renewal", func() error {
		replies, err := store.Apply(ctx, []dedup.Op{{Verb: dedup.Renew, ID: idOf(key), Owner: dedup.Owner{1}, TTL: time.Hour}})
		require.NoError(t, err)
		require.True(t, replies[0].Applied || replies[0].Err != nil)
		return replies[0].Err
	})
}

// These keys and values are stored by users, and must stay readable.
func TestGoldenFormat(t *testing.T) {
	server := testenv.StartRedis(t)
	store := redisstore.New(server.Client(t), redisstore.Config{})
	owner := dedup.Owner{0xab, 15: 0xcd}
	for key, golden := range map[string]struct {
		id     dedup.ID
		value  string
		record dedup.Record
	}{
		"dedup:billing:orders:urn:a-1": {dedup.ID{Namespace: "billing", Scope: "orders", Key: "urn:a-1"}, "7301", dedup.Record{State: dedup.Done}},
		"dedup:a%3Ab::%7Bx%7D%20%25%FF": {
			dedup.ID{Namespace: "a:b", Key: "{x} %\xff"}, "c1:ab0000000000000000000000000000cd:", dedup.Record{State: dedup.Claimed, Owner: owner},
		},
		"dedup:n:s:k": {
			dedup.ID{Namespace: "n", Scope: "s", Key: "k"}, "d1:ab0000000000000000000000000000cd:\x01\x01ok",
			dedup.Record{State: dedup.Done, Owner: owner, Data: []byte("\x01\x01ok")},
		},
	} {
		verb := map[dedup.State]dedup.Verb{dedup.Claimed: dedup.Claim, dedup.Done: dedup.Complete}[golden.record.State]
		_, err := store.Apply(t.Context(), []dedup.Op{{Verb: verb, ID: golden.id, Owner: owner, Data: golden.record.Data, TTL: time.Hour}})
		require.NoError(t, err)
		assert.Equal(t, golden.value, server.Admin.Get(t.Context(), key).Val())

		require.NoError(t, server.Admin.Set(t.Context(), key, golden.value, 0).Err())
		replies, err := store.Apply(t.Context(), []dedup.Op{{Verb: dedup.Read, ID: golden.id}})
		require.NoError(t, err)
		assert.Equal(t, dedup.Reply{Record: golden.record}, replies[0])
	}
}

func TestForeignValueFailsItsOwnKeyOnly(t *testing.T) {
	server, ctx := testenv.StartRedis(t), t.Context()
	store := redisstore.New(server.Client(t), redisstore.Config{})
	guard := testenv.NewGuard(t, store, dedup.Config{Namespace: "n"})
	owner := strings.Repeat("a", 32)
	values := []string{"1", "", "secret", "c1:", "c1:" + strings.Repeat("z", 32) + ":", "d2:" + owner + ":", "d1:" + owner + ":\x09\x00", "list"}
	for i, value := range values {
		key := fmt.Sprint(i)
		if value == "list" {
			server.Admin.LPush(ctx, "dedup:n:s:"+key, "x")
		} else {
			server.Admin.Set(ctx, "dedup:n:s:"+key, value, 0)
		}
		for _, verb := range []dedup.Verb{dedup.Claim, dedup.Complete} {
			replies, err := store.Apply(ctx, []dedup.Op{
				{Verb: verb, ID: dedup.ID{Namespace: "n", Scope: "s", Key: key}, Owner: dedup.Owner{1}, TTL: time.Hour},
				{Verb: verb, ID: dedup.ID{Namespace: "n", Scope: "healthy", Key: key}, Owner: dedup.Owner{1}, TTL: time.Hour},
			})
			require.NoError(t, err)
			assert.False(t, replies[0].Applied)
			assert.True(t, replies[1].Applied)
		}

		err := do(t, guard, key)
		require.ErrorIs(t, err, dedup.ErrCorrupt, "%q", value)
		assert.NotContains(t, err.Error(), "secret")
		found, err := guard.Forget(ctx, "s", key, false)
		require.NoError(t, err)
		assert.True(t, found)
		require.NoError(t, do(t, guard, key))
	}
}

func TestWritesDoNotCountWithoutReplicas(t *testing.T) {
	server := testenv.StartRedis(t)
	replica := server.StartReplica(t)
	guard := testenv.NewGuard(t, redisstore.New(server.Client(t), redisstore.Config{Replicas: 1}), dedup.Config{Namespace: "n"})
	testenv.Await(t, time.Minute, "a write", func() error { return do(t, guard, "a") })
	assert.Equal(t, "7301", replica.Admin.Get(t.Context(), "dedup:n:s:a").Val())
	replica.Kill()
	err := do(t, guard, "b")
	require.ErrorIs(t, err, dedup.ErrUnavailable)
	require.ErrorContains(t, err, "0 of 1 replicas")
}

func TestEvictingPolicyIsWarnedOfOnce(t *testing.T) {
	for settings, warnings := range map[string]int{
		"--maxmemory-policy noeviction":                                   0,
		"--maxmemory-policy volatile-lru --rename-command CONFIG hidden":  1,
		"--maxmemory-policy volatile-lru --rename-command INFO elsewhere": 0,
	} {
		var log testenv.Log
		client := testenv.StartRedisWith(t, "redis-server", strings.Fields(settings)...).Client(t)
		guard := testenv.NewGuard(t, redisstore.New(client, redisstore.Config{Logger: log.Logger()}), dedup.Config{})
		require.NoError(t, do(t, guard, "a"))
		require.NoError(t, do(t, guard, "b"))
		assert.Equal(t, warnings, strings.Count(log.String(), "noeviction"), settings)
	}
}

func TestBadSettingsAndWrongPassword(t *testing.T) {
	_, err := dedup.New(redisstore.New(nil, redisstore.Config{}), dedup.Config{Namespace: "n"})
	require.ErrorContains(t, err, "client is nil")

	client := redis.NewClient(&redis.Options{Addr: testenv.StartRedisWith(t, "redis-server", "--requirepass", "right").Addr, Password: "hunter2"})
	defer client.Close()
	_, err = dedup.New(redisstore.New(client, redisstore.Config{Replicas: -1}), dedup.Config{Namespace: "n"})
	require.ErrorContains(t, err, "Config.Replicas")

	guard := testenv.NewGuard(t, redisstore.New(client, redisstore.Config{}), dedup.Config{})
	err = do(t, guard, "a")
	require.ErrorContains(t, err, "WRONGPASS")
	assert.NotContains(t, err.Error()+guard.Log.String(), "hunter2")
}

func TestMain(m *testing.M) { testenv.Main(m) }

// A caller who is alone talks to Redis itself, and must still get an answer.
func TestLoneCallerOutlivesAHang(t *testing.T) {
	t.Parallel()
	proxy := testenv.StartProxy(t, testenv.StartRedis(t).Addr)
	store := redisstore.New(testenv.RedisClient(t, proxy.Addr), redisstore.Config{})
	require.True(t, store.Bounded())
	guard := testenv.NewGuard(t, store, dedup.Config{})
	for i := range 5 {
		require.NoError(t, do(t, guard, fmt.Sprint(i)))
	}
	proxy.Frozen.Store(true)
	_, err := guard.Do(context.Background(), dedup.Call{Key: "a"}, nil)
	require.ErrorIs(t, err, dedup.ErrUnavailable)
	proxy.Frozen.Store(false)

	patient := redis.NewClient(&redis.Options{Addr: proxy.Addr, ReadTimeout: -1})
	defer patient.Close()
	assert.False(t, redisstore.New(patient, redisstore.Config{}).Bounded())
}
