package redistest

import (
	"context"
	"fmt"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/redisstore"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

// handler runs work unless key is claimed or done.
type handler func(key string, work func()) error

// firstRelease claims and completes a key with the commands and values of release 0a1ef39.
func firstRelease(ctx context.Context, client *redis.Client) handler {
	return func(key string, work func()) error {
		key = "dedup:n:s:" + key
		won, err := client.SetNX(ctx, key, "c1:ab0000000000000000000000000000cd:", time.Minute).Result()
		if !won {
			return err
		}
		work()
		return client.Set(ctx, key, "7301", time.Hour).Err()
	}
}

// Two replicas are replaced one at a time, while both are sent every key, new and old.
func TestRollingDeployTurnsCompactOnAndOff(t *testing.T) {
	t.Parallel()
	server, ctx := testenv.StartRedis(t), t.Context()
	thisRelease := func(config redisstore.Config) handler {
		// With so short a lease, a compact store does not pause at its start.
		guard := testenv.NewGuard(t, redisstore.New(server.Client(t), config), dedup.Config{Namespace: "n", Lease: 4 * time.Second})
		return func(key string, work func()) error {
			_, err := guard.Do(ctx, dedup.Call{Scope: "s", Key: key}, func(context.Context) ([]byte, error) {
				work()
				return nil, nil
			})
			return err
		}
	}
	var ledger testenv.Ledger
	var next atomic.Int64
	replicas := []handler{firstRelease(ctx, server.Admin), firstRelease(ctx, server.Admin)}
	deliver := func(key int64, first int) {
		for i := range replicas {
			assert.NoError(t, replicas[(first+i)%2](fmt.Sprint(key), func() { ledger.Add(fmt.Sprint(key)) }))
		}
	}
	for stage, config := range []redisstore.Config{{}, {}, compact, compact, {}, {}} {
		replicas[stage%2] = thisRelease(config)
		for key := range next.Load() {
			if key%16 == 0 {
				deliver(key, 0)
			}
		}
		until := time.Now().Add(100 * time.Millisecond)
		if config.Compact {
			until = until.Add(600 * time.Millisecond)
		}
		var wg sync.WaitGroup
		for caller := range 4 {
			wg.Go(func() {
				for time.Now().Before(until) {
					deliver(next.Add(1)-1, caller)
					time.Sleep(time.Millisecond)
				}
			})
		}
		wg.Wait()
	}
	assertDone(t, redisstore.New(server.Admin, redisstore.Config{}), numbered(int(next.Load()))...)
	assert.Empty(t, ledger.Doubled())
	assert.EqualValues(t, next.Load(), ledger.Keys())
	assert.NotEmpty(t, server.Admin.Keys(ctx, "*}").Val(), "buckets")
}

// heldBack is a client whose next command waits until before has returned.
type heldBack struct {
	redis.UniversalClient
	before func()
}

func (c *heldBack) Process(ctx context.Context, cmd redis.Cmder) error {
	if before := c.before; before != nil {
		c.before = nil
		before()
	}
	return c.UniversalClient.Process(ctx, cmd)
}

func TestClaimThatIsDelayedPastTheSwitchSeesCompactKeys(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	for i, delayed := 0, false; !delayed; i++ { // A claim that also looks for the notice is not held back.
		require.Less(t, i, 100)
		client, key := &heldBack{UniversalClient: server.Admin}, strconv.Itoa(i)
		plain := redisstore.New(client, redisstore.Config{})
		applyAll(t, plain, dedup.Read, 0, key)
		client.before = func() {
			applyAll(t, startCompact(t, server.Admin), dedup.Complete, time.Hour, key)
			delayed = true
		}
		reply := applyAll(t, plain, dedup.Claim, time.Hour, key)[0]
		assert.Equal(t, !delayed, reply.Applied)
		assert.Equal(t, !delayed, server.Admin.Exists(t.Context(), "dedup:n:s:"+key).Val() == 1, "its claim is taken back")
	}
}

func TestCompactStoreWaitsForOthersToSeeItsNotice(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	plain := redisstore.New(server.Admin, redisstore.Config{})
	applyAll(t, plain, dedup.Read, 0, "a")
	applyAll(t, redisstore.New(server.Admin, compact), dedup.Complete, 4*time.Second, "a")
	assertDone(t, plain, "a")
}

func TestNoticeIsPutBackAndThenLapses(t *testing.T) {
	t.Parallel()
	server, ctx := testenv.StartRedis(t), t.Context()
	store, plain := startCompact(t, server.Admin), redisstore.New(server.Admin, redisstore.Config{})
	applyAll(t, store, dedup.Complete, time.Hour, "a")
	require.EqualValues(t, 1, server.Admin.Del(ctx, "dedup:n:%compact").Val())
	testenv.Await(t, time.Minute, "the notice", func() error {
		applyAll(t, store, dedup.Complete, time.Hour, "b")
		return server.Admin.Get(ctx, "dedup:n:%compact").Err()
	})
	assertDone(t, plain, "a")

	// It is as if the retention had passed. Claims go back to a plain SET.
	require.NoError(t, server.Admin.FlushAll(ctx).Err())
	testenv.Await(t, time.Minute, "a claim without a script", func() error {
		require.NoError(t, server.Admin.ConfigResetStat(ctx).Err())
		applyAll(t, plain, dedup.Claim, time.Hour, testenv.Name(t))
		if calls := server.Admin.InfoMap(ctx, "commandstats").Item("Commandstats", "cmdstat_evalsha"); calls != "" {
			return fmt.Errorf("evalsha had %s", calls)
		}
		return nil
	})
}

func TestNoticeThatIsPutBackOutlastsEarlierKeys(t *testing.T) {
	t.Parallel()
	server, ctx := testenv.StartRedis(t), t.Context()
	store := startCompact(t, server.Admin)
	applyAll(t, store, dedup.Complete, time.Hour, "lasting")
	require.EqualValues(t, 1, server.Admin.Del(ctx, "dedup:n:%compact").Val())
	testenv.Await(t, time.Minute, "the notice", func() error {
		applyAll(t, store, dedup.Complete, time.Minute, "brief")
		return server.Admin.Get(ctx, "dedup:n:%compact").Err()
	})
	notice := server.Admin.PTTL(ctx, "dedup:n:%compact").Val()
	assert.Greater(t, notice, applyAll(t, store, dedup.Read, 0, "lasting")[0].Record.TTL)
}

func TestCompactCompletesWorkWhileTheNoticesNodeHangs(t *testing.T) {
	t.Parallel()
	cluster := testenv.StartRedisCluster(t)
	nodeOf := func(key string) *testenv.Redis {
		return cluster.Nodes[cluster.Nodes[0].Admin.ClusterKeySlot(t.Context(), key).Val()*3/16384]
	}
	hung, key := nodeOf("dedup:n:%compact"), "a"
	for nodeOf("dedup:n:s:"+key) == hung {
		key += "a"
	}
	client := redis.NewClusterClient(&redis.ClusterOptions{Addrs: []string{hung.Addr}, ContextTimeoutEnabled: true})
	defer client.Close()
	store := startCompact(t, client)
	hung.Signal(syscall.SIGSTOP)
	defer hung.Signal(syscall.SIGCONT)

	applyAll(t, store, dedup.Claim, time.Hour, key)
	testenv.Await(t, 10*time.Second, "the completion", func() error { // The first try is spent on the notice.
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		replies, err := store.Apply(ctx, []dedup.Op{{Verb: dedup.Complete, ID: idOf(key), Owner: dedup.Owner{1}, TTL: time.Hour}})
		require.NoError(t, err)
		return replies[0].Err
	})
	assertDone(t, store, key)
}

// Two owners can each complete a key, one in either form, once a lease has run out.
func TestForgetRemovesBothFormsOfAKey(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	store := startCompact(t, server.Admin)
	applyAll(t, store, dedup.Complete, time.Hour, "a")
	applyAll(t, redisstore.New(server.Admin, redisstore.Config{}), dedup.Complete, time.Hour, "a")

	// This is a new store's first call, as in dedupctl.
	assert.True(t, applyAll(t, redisstore.New(server.Admin, redisstore.Config{}), dedup.Forget, 0, "a")[0].Applied)
	assert.True(t, applyAll(t, store, dedup.Claim, time.Hour, "a")[0].Applied)
}

func TestUserWithoutCompactsCommands(t *testing.T) {
	t.Parallel()
	server, ctx := testenv.StartRedis(t), t.Context()
	server.AddDocumentedUser(t)
	require.NoError(t, server.Admin.ACLSetUser(ctx, testenv.RedisUser, "-getrange", "-setrange", "-time").Err())
	client := redis.NewClient(&redis.Options{Addr: server.Addr, Username: testenv.RedisUser, Password: testenv.RedisPassword})
	defer client.Close()
	guard := func(config redisstore.Config) *testenv.Guard {
		return testenv.NewGuard(t, redisstore.New(client, config), dedup.Config{Namespace: "n"})
	}
	require.NoError(t, do(t, guard(redisstore.Config{}), "a"))
	require.Empty(t, server.Denials(t))

	require.ErrorContains(t, do(t, guard(compact), "b"), "needs GETRANGE, SETRANGE and TIME")
	assert.Equal(t, []string{"dedup:n:s:a"}, server.Admin.Keys(ctx, "*").Val(), "it has put up no notice")

	// If another user makes buckets, this one holds their work, and does not run it again.
	applyAll(t, startCompact(t, server.Admin), dedup.Complete, time.Hour, "c")
	require.ErrorIs(t, do(t, guard(redisstore.Config{}), "c"), dedup.ErrUnavailable)
	require.NoError(t, do(t, guard(redisstore.Config{}), "d"))
}
