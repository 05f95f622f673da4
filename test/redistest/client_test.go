package redistest

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/redisstore"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

func asyncClient(t *testing.T, client redis.UniversalClient) redis.UniversalClient {
	async, err := client.AsyncAutoPipeline()
	require.NoError(t, err)
	t.Cleanup(func() { _ = async.Close() })
	return async
}

// slowToReturn is an asynchronous client whose reply always comes before Process
// returns, as it does now and then on a busy machine.
type slowToReturn struct{ redis.UniversalClient }

func (c slowToReturn) Process(ctx context.Context, cmd redis.Cmder) error {
	err := c.UniversalClient.Process(ctx, cmd)
	_ = cmd.Err() // This waits for the reply.
	return err
}

func TestAsyncClientKeepsTheErrorsOfReplies(t *testing.T) {
	t.Parallel()
	client := slowToReturn{asyncClient(t, testenv.StartRedis(t).Client(t))}
	guard := testenv.NewGuard(t, redisstore.New(client, redisstore.Config{}), dedup.Config{})
	require.NoError(t, do(t, guard, "a"))
	status, err := guard.Inspect(t.Context(), "s", "a")
	require.NoError(t, err)
	assert.Equal(t, dedup.Done, status.State)
}

type hidden struct{ redis.UniversalClient }

func TestReplicasWithAWrappedClient(t *testing.T) {
	t.Parallel()
	config := redisstore.Config{Replicas: 1, ReplicaTimeout: 50 * time.Millisecond}
	claim := func(client redis.UniversalClient, key string) dedup.Reply {
		op := dedup.Op{Verb: dedup.Claim, ID: dedup.ID{Namespace: "n", Scope: "s", Key: key}, Owner: dedup.Owner{1}, TTL: time.Hour}
		replies, err := redisstore.New(client, config).Apply(t.Context(), []dedup.Op{op})
		require.NoError(t, err)
		return replies[0]
	}
	cluster := testenv.StartRedisCluster(t)
	client := cluster.Client(t)

	t.Run("a hidden Cluster or Ring is refused", func(t *testing.T) {
		ring := newRing(t, &redis.RingOptions{Addrs: map[string]string{"a": cluster.Nodes[0].Addr}})
		for _, wrapped := range []redis.UniversalClient{hidden{client}, hidden{ring}, asyncClient(t, client)} {
			_, err := dedup.New(redisstore.New(wrapped, config), dedup.Config{Namespace: "n"})
			require.ErrorContains(t, err, "*redis.ClusterClient")
			require.NoError(t, redisstore.New(wrapped, redisstore.Config{}).Validate())
		}
	})

	t.Run("an embedded Cluster asks each key's master", func(t *testing.T) {
		cluster.StartReplicas(t)[0].Kill()
		wrapped := struct{ *redis.ClusterClient }{client}
		for i := range 20 {
			key := fmt.Sprint(i)
			master, err := client.MasterForKey(t.Context(), "dedup:n:s:"+key)
			require.NoError(t, err)
			if master.Options().Addr == cluster.Nodes[0].Addr {
				require.ErrorContains(t, claim(wrapped, key).Err, "0 of 1 replicas")
			} else {
				testenv.Await(t, time.Minute, "a claim", func() error { return claim(wrapped, key).Err })
			}
		}
	})

	t.Run("one server may be hidden", func(t *testing.T) {
		server := testenv.StartRedis(t)
		replica := server.StartReplica(t)
		clients := []redis.UniversalClient{hidden{server.Client(t)}, asyncClient(t, server.Client(t))}
		for _, wrapped := range clients {
			testenv.Await(t, time.Minute, "a claim", func() error { return claim(wrapped, "a").Err })
		}
		replica.Kill()
		for _, wrapped := range clients {
			require.ErrorContains(t, claim(wrapped, "b").Err, "0 of 1 replicas")
		}
	})
}

func TestOldestRedisTakesOneRoundTripEach(t *testing.T) {
	t.Parallel()
	assertOneRoundTripEach(t, testenv.StartOldestRedis(t))
}

func TestPlainWorkNeedsNoScriptIfTheServerComparesAndSets(t *testing.T) {
	t.Parallel()
	for _, program := range []string{"redis-server", "valkey-server"} {
		server := testenv.StartRedisWith(t, program)
		guard := testenv.NewGuard(t, redisstore.New(server.Client(t), redisstore.Config{}), dedup.Config{})
		require.NoError(t, do(t, guard, "a"))
		assert.Equal(t, "7301", server.Admin.Get(t.Context(), server.Admin.RandomKey(t.Context()).Val()).Val())
		comparesAndSets := !strings.HasPrefix(fmt.Sprint(server.Admin.Do(t.Context(), "set", "b", "1", "ifeq", "0").Err()), "ERR")
		ranScript := strings.Contains(server.Admin.Info(t.Context(), "commandstats").Val(), "cmdstat_eval")
		assert.Equal(t, comparesAndSets, !ranScript, program)
	}
}

// wrapsErrors is a hook that adds to each command's error, as go-redis allows.
type wrapsErrors struct{}

func (wrapsErrors) DialHook(next redis.DialHook) redis.DialHook { return next }

func (wrapsErrors) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return next
}

func (wrapsErrors) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, cmd redis.Cmder) error {
		if err := next(ctx, cmd); err != nil {
			cmd.SetErr(fmt.Errorf("traced: %w", err))
		}
		return cmd.Err()
	}
}

func TestOldestRedisCompletesThroughAHookThatWrapsErrors(t *testing.T) {
	t.Parallel()
	client := testenv.StartOldestRedis(t).Client(t)
	client.AddHook(wrapsErrors{})
	store := redisstore.New(client, redisstore.Config{})
	for _, verb := range []dedup.Verb{dedup.Claim, dedup.Complete} {
		op := dedup.Op{Verb: verb, ID: dedup.ID{Namespace: "n", Key: "a"}, Owner: dedup.Owner{1}, TTL: time.Hour}
		replies, err := store.Apply(t.Context(), []dedup.Op{op})
		require.NoError(t, err)
		require.NoError(t, replies[0].Err)
		assert.True(t, replies[0].Applied)
	}
}

func TestClearingOutputsAmongOtherWorkTakesOneRoundTrip(t *testing.T) {
	t.Parallel()
	proxy := testenv.StartProxy(t, testenv.StartRedis(t).Addr)
	store := redisstore.New(testenv.RedisClient(t, proxy.Addr), redisstore.Config{})
	complete := func(key, data string) dedup.Op {
		return dedup.Op{Verb: dedup.Complete, ID: dedup.ID{Namespace: "n", Key: key}, Owner: dedup.Owner{1}, TTL: time.Hour, Data: []byte(data)}
	}
	read := dedup.Op{Verb: dedup.Read, ID: dedup.ID{Namespace: "n", Key: "b"}}
	_, err := store.Apply(t.Context(), []dedup.Op{complete("a", "outputs"), read}) // This also opens the pipelines' connection.
	require.NoError(t, err)

	proxy.Writes.Store(0)
	replies, err := store.Apply(t.Context(), []dedup.Op{complete("a", ""), read})
	require.NoError(t, err)
	assert.True(t, replies[0].Applied)
	assert.EqualValues(t, 1, proxy.Writes.Load())
}
