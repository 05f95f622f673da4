package redistest

import (
	"encoding/hex"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/redisstore"
	"github.com/watermilldedup/watermill-dedup/internal/rediskey"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

var compact = redisstore.Config{Compact: true}

func idOf(key string) dedup.ID { return dedup.ID{Namespace: "n", Scope: "s", Key: key} }

func bucketOf(key string) string {
	return rediskey.Bucket("dedup", idOf(key), rediskey.Encode("dedup", idOf(key)))
}

func numbered(n int) (keys []string) {
	for i := range n {
		keys = append(keys, strconv.Itoa(i))
	}
	return keys
}

// neighbours returns n keys of one bucket, which so fills as it would among 16,384
// times as many. Redis itself shows that they share a slot in TestCompactOnCluster.
func neighbours(n int) []string { return neighboursIn(0, n) }

func neighboursIn(bucket byte, n int) (keys []string) {
	// A message that ends with its own CRC has a CRC of zero. Flipping the same bits of
	// that ending gives them all the same other CRC.
	for i := 0; len(keys) < n; i++ {
		var crc uint16
		for _, c := range []byte(fmt.Sprint("dedup:n:s:", i)) {
			crc ^= uint16(c) << 8
			for range 8 {
				crc = crc<<1 ^ (crc>>15)*0x1021
			}
		}
		key := strconv.Itoa(i) + string([]byte{byte(crc >> 8), byte(crc) ^ bucket})
		if rediskey.Encode("dedup", idOf(key)) == "dedup:n:s:"+key {
			keys = append(keys, key)
		}
	}
	return keys
}

func applyAll(t *testing.T, store dedup.Store, verb dedup.Verb, ttl time.Duration, keys ...string) (replies []dedup.Reply) {
	t.Helper()
	for batch := range slices.Chunk(keys, 250) {
		var ops []dedup.Op
		for _, key := range batch {
			ops = append(ops, dedup.Op{Verb: verb, ID: idOf(key), Owner: dedup.Owner{1}, TTL: ttl})
		}
		got, err := store.Apply(t.Context(), ops)
		require.NoError(t, err)
		for _, reply := range got {
			require.NoError(t, reply.Err)
		}
		replies = append(replies, got...)
	}
	return replies
}

func assertDone(t *testing.T, store dedup.Store, keys ...string) {
	t.Helper()
	for i, reply := range applyAll(t, store, dedup.Claim, time.Hour, keys...) {
		require.Equal(t, dedup.Reply{Record: dedup.Record{State: dedup.Done}}, reply, "key %q", keys[i])
	}
}

// startCompact returns a compact store whose notice is ripe.
func startCompact(t *testing.T, client redis.UniversalClient) *redisstore.Store {
	store := redisstore.New(client, compact)
	applyAll(t, store, dedup.Claim, time.Hour, "first")
	applyAll(t, store, dedup.Release, 0, "first")
	return store
}

func TestCompactBucketGrowsAndForgetsNothing(t *testing.T) {
	t.Parallel()
	for name, start := range map[string]func(testenv.TB) *testenv.Redis{"Redis": testenv.StartRedis, "Redis 6.2": testenv.StartOldestRedis} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			server, keys := start(t), neighbours(6100)
			store := startCompact(t, server.Admin)
			applyAll(t, store, dedup.Complete, time.Hour, keys...)
			assertDone(t, store, keys...)
			assert.EqualValues(t, 2, server.Admin.DBSize(t.Context()).Val(), "the bucket and the notice")

			applyAll(t, store, dedup.Forget, 0, keys[:100]...)
			for _, reply := range applyAll(t, store, dedup.Claim, time.Hour, keys[:100]...) {
				require.True(t, reply.Applied)
			}
			assertDone(t, store, keys[100:]...)
		})
	}
}

// One bucket's size is partly chance, so this takes the mean of many.
func TestCompactBytesForEachKey(t *testing.T) {
	t.Parallel()
	const buckets = 40
	server := testenv.StartRedis(t)
	store, stored := startCompact(t, server.Admin), 0
	// These are a bucket's shares of 1 and 10 million keys.
	for _, size := range []struct{ keys, mostEach int }{{61, 32}, {610, 48}} {
		var used int64
		for bucket := range byte(buckets) {
			keys := neighboursIn(bucket, size.keys)
			applyAll(t, store, dedup.Complete, time.Hour, keys[stored:]...)
			used += server.Admin.MemoryUsage(t.Context(), bucketOf(keys[0])).Val()
		}
		stored = size.keys
		assert.EqualValues(t, buckets+1, server.Admin.DBSize(t.Context()).Val())
		assert.Less(t, used, int64(buckets*size.keys*size.mostEach))
	}
}

// After a long pause, every bucket is due for a rebuild at once.
func TestCompactSpreadsRebuildsOverCalls(t *testing.T) {
	t.Parallel()
	const buckets, staleAt, longAgo = 24, 8, "\x00\x00\x00\x00\x00\x01"
	server, ctx := testenv.StartRedis(t), t.Context()
	store := startCompact(t, server.Admin)
	var batch []string
	for bucket := range byte(buckets) {
		keys := neighboursIn(bucket, 800)
		applyAll(t, store, dedup.Complete, time.Hour, keys...)
		require.NoError(t, server.Admin.SetRange(ctx, bucketOf(keys[0]), staleAt, longAgo).Err())
		batch = append(batch, keys[0])
	}
	for due := batch; len(due) > 0; {
		applyAll(t, store, dedup.Complete, time.Hour, batch...)
		before := len(due)
		due = slices.DeleteFunc(slices.Clone(due), func(key string) bool {
			return server.Admin.GetRange(ctx, bucketOf(key), staleAt, staleAt+5).Val() != longAgo
		})
		require.Less(t, len(due), before)
		require.Less(t, before-len(due), buckets, "one call rebuilt them all")
	}
	assertDone(t, store, batch...)
}

func TestCompactKeysLastForTheirOwnRetention(t *testing.T) {
	t.Parallel()
	server, keys := testenv.StartRedis(t), neighbours(1011)
	store, bucket := startCompact(t, server.Admin), bucketOf(keys[0])
	brief, lasting, last := keys[:1000], keys[1000:1010], keys[1010]
	began := time.Now()
	applyAll(t, store, dedup.Complete, 2*time.Second, brief[:500]...)
	applyAll(t, store, dedup.Complete, time.Hour, lasting...)
	applyAll(t, store, dedup.Complete, 2*time.Second, brief[500:]...)
	assert.GreaterOrEqual(t, server.Admin.PTTL(t.Context(), "dedup:n:%compact").Val(), time.Hour-time.Since(began), "the notice")

	testenv.Await(t, time.Minute, "the brief keys to expire", func() error {
		for _, reply := range applyAll(t, store, dedup.Read, 0, brief...) {
			if reply.Record.State != dedup.Absent {
				return fmt.Errorf("one has %v left", reply.Record.TTL)
			}
			require.Greater(t, time.Since(began), 2*time.Second-time.Millisecond, "a key was forgotten early")
		}
		return nil
	})
	applyAll(t, store, dedup.Complete, time.Second, last)
	assert.Less(t, server.Admin.StrLen(t.Context(), bucket).Val(), int64(400), "one write returns the memory of a burst")
	assertDone(t, store, lasting...)
	assert.Greater(t, server.Admin.PTTL(t.Context(), bucket).Val(), time.Hour-time.Since(began))
}

func TestCompactMemoryIsBoundedAndComesBack(t *testing.T) {
	t.Parallel()
	const retention = 200 * time.Millisecond
	server, keys := testenv.StartRedis(t), neighbours(4000)
	store, bucket := startCompact(t, server.Admin), bucketOf(keys[0])
	// At most 200 keys are live at a time, for at least 20 retentions. The bucket's size
	// at any moment is partly chance, so its mean is what is bounded.
	var total, samples int64
	for batch := range slices.Chunk(keys, 20) {
		sent := time.Now()
		applyAll(t, store, dedup.Complete, retention, batch...)
		for _, reply := range applyAll(t, store, dedup.Read, 0, batch...) {
			require.True(t, reply.Record.State == dedup.Done || time.Since(sent) > retention-time.Millisecond)
		}
		total += server.Admin.StrLen(t.Context(), bucket).Val()
		samples++
		time.Sleep(retention / 10)
	}
	assert.Less(t, total/samples, int64(200*48))
	// Counting keys does not make Redis look at them.
	testenv.Await(t, time.Minute, "only the notice to be left", func() error {
		if n := server.Admin.DBSize(t.Context()).Val(); n > 1 {
			return fmt.Errorf("there are %d keys", n)
		}
		return nil
	})
	assert.InDelta(t, 0, server.Admin.TTL(t.Context(), "dedup:n:%compact").Val().Seconds(), 11)
	assert.NotEqual(t, time.Duration(-1), server.Admin.TTL(t.Context(), "dedup:n:%compact").Val())
}

// These keys and values are stored by users, and must stay readable.
func TestCompactGoldenFormat(t *testing.T) {
	t.Parallel()
	server, ctx := testenv.StartRedis(t), t.Context()
	const bucket, fingerprint = "dedup:n:s:{15881}", "3f9a46679e9a7f6bff38"
	const year2100, vacancy = "03bb2cc3d800", "00000000000000000000000000000000"
	store := startCompact(t, server.Admin)
	applyAll(t, store, dedup.Complete, time.Hour, "1001")
	assert.ElementsMatch(t, []string{bucket, "dedup:n:%compact"}, server.Admin.Keys(ctx, "*").Val())
	assert.Regexp(t, "^01"+"000001"+"0002"+".{28}"+fingerprint+".{12}"+vacancy+"$", hex.EncodeToString([]byte(server.Admin.Get(ctx, bucket).Val())))
	assert.Regexp(t, `^\d{13}$`, server.Admin.Get(ctx, "dedup:n:%compact").Val())

	// There are three pages, one entry wide, and the salt is 7.
	golden, err := hex.DecodeString("01" + "000003" + "0001" + "0007" + year2100 + year2100 + vacancy + fingerprint + year2100 + vacancy)
	require.NoError(t, err)
	require.NoError(t, server.Admin.Set(ctx, bucket, golden, time.Hour).Err())
	found := applyAll(t, redisstore.New(server.Admin, redisstore.Config{}), dedup.Read, 0, "1001")[0].Record
	assert.Equal(t, dedup.Done, found.State)
	assert.WithinDuration(t, time.Date(2100, 1, 1, 0, 0, 0, 0, time.UTC), time.Now().Add(found.TTL), time.Minute)
	assert.EqualValues(t, 1, rediskey.CountLive(golden, time.Hour))

	golden[0] = 2
	require.NoError(t, server.Admin.Set(ctx, bucket, golden, time.Hour).Err())
	guard := testenv.NewGuard(t, store, dedup.Config{Namespace: "n"})
	require.ErrorIs(t, do(t, guard, "1001"), dedup.ErrCorrupt, "a later version is refused")
	require.NoError(t, do(t, guard, "1002"))
}

func TestCompactOnCluster(t *testing.T) {
	t.Parallel()
	cluster, ctx := testenv.StartRedisCluster(t), t.Context()
	store, keys := startCompact(t, cluster.Client(t)), neighbours(3)
	applyAll(t, store, dedup.Complete, time.Hour, numbered(500)...)
	assertDone(t, store, numbered(500)...)

	// The bucket moves, and the slot is left half migrated. Whichever node is asked,
	// a done key must not look new.
	applyAll(t, store, dedup.Complete, time.Hour, keys[0])
	from, to := cluster.Nodes[0], cluster.Nodes[1]
	require.Zero(t, from.Admin.ClusterKeySlot(ctx, bucketOf(keys[0])).Val())
	require.NoError(t, to.Admin.Do(ctx, "cluster", "setslot", 0, "importing", from.Admin.ClusterMyID(ctx).Val()).Err())
	require.NoError(t, from.Admin.Do(ctx, "cluster", "setslot", 0, "migrating", to.Admin.ClusterMyID(ctx).Val()).Err())
	for range 2 {
		for _, store := range []dedup.Store{store, redisstore.New(cluster.Client(t), redisstore.Config{})} {
			replies, err := store.Apply(ctx, []dedup.Op{{Verb: dedup.Claim, ID: idOf(keys[0]), Owner: dedup.Owner{2}, TTL: time.Hour}})
			require.NoError(t, err)
			assert.False(t, replies[0].Applied)
		}
		require.NoError(t, from.Admin.Migrate(ctx, "127.0.0.1", testenv.Port(to.Addr), bucketOf(keys[0]), 0, 5*time.Second).Err())
	}
	require.NoError(t, cluster.MoveSlot(0, from, to))
	assertDone(t, store, keys[0])
}

func TestCompactOnShards(t *testing.T) {
	t.Parallel()
	ring := newRing(t, &redis.RingOptions{Addrs: map[string]string{"a": testenv.StartRedis(t).Addr, "b": testenv.StartRedis(t).Addr}})
	keys := slices.Concat(neighbours(200), numbered(200))
	// A hidden Ring sends a script to its first key's server, as a sharding proxy does.
	stores := []dedup.Store{startCompact(t, hidden{ring}), startCompact(t, ring), redisstore.New(hidden{ring}, redisstore.Config{})}
	applyAll(t, stores[0], dedup.Claim, time.Hour, keys...)
	applyAll(t, stores[0], dedup.Complete, time.Hour, keys...)
	slices.Reverse(keys)
	for _, store := range stores {
		assertDone(t, store, keys...)
	}
}

func TestCompactCompletionIsSentTwice(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	proxy := testenv.StartProxy(t, server.Addr)
	store, keys := startCompact(t, testenv.RedisClient(t, proxy.Addr)), neighbours(100)
	for _, verb := range []dedup.Verb{dedup.Claim, dedup.Complete} {
		lost := proxy.LoseReply(regexp.MustCompile("\r\n(claim|complete)\r\n").Match)
		for _, reply := range applyAll(t, store, verb, time.Hour, keys...) {
			require.True(t, reply.Applied)
		}
		<-lost
	}
	assert.EqualValues(t, 100, rediskey.CountLive([]byte(server.Admin.Get(t.Context(), bucketOf(keys[0])).Val()), time.Hour))
}

func TestCompactKeepsTheClaimWhenRedisIsFull(t *testing.T) {
	t.Parallel()
	server, ctx := testenv.StartRedis(t), t.Context()
	store := startCompact(t, server.Admin)
	applyAll(t, store, dedup.Complete, time.Hour, "done")
	applyAll(t, store, dedup.Claim, time.Hour, "running")
	require.NoError(t, server.Admin.ConfigSet(ctx, "maxmemory", "1").Err())
	replies, err := store.Apply(ctx, []dedup.Op{{Verb: dedup.Complete, ID: idOf("running"), Owner: dedup.Owner{1}, TTL: time.Hour}})
	require.NoError(t, err)
	require.ErrorContains(t, replies[0].Err, "OOM")
	assert.Equal(t, dedup.Claimed, applyAll(t, store, dedup.Read, 0, "running")[0].Record.State)
	assertDone(t, store, "done")
}

func TestCompactRefusesAPrefixThatSpoilsItsTags(t *testing.T) {
	client := testenv.RedisClient(t, testenv.Addr(t))
	for prefix, ok := range map[string]bool{"a": true, "{a}": true, "a}": true, "a{": false, "{}a": false} {
		assert.Equal(t, ok, redisstore.New(client, redisstore.Config{Prefix: prefix, Compact: true}).Validate() == nil, prefix)
		assert.NoError(t, redisstore.New(client, redisstore.Config{Prefix: prefix}).Validate())
	}
}
