package redistest

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/redisstore"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

func newRing(t *testing.T, options *redis.RingOptions) *redis.Ring {
	ring := redis.NewRing(options)
	t.Cleanup(func() { _ = ring.Close() })
	return ring
}

func TestRingWithAShardDownRunsNothingAgain(t *testing.T) {
	proxy := testenv.StartProxy(t, testenv.StartRedis(t).Addr)
	ring := newRing(t, &redis.RingOptions{Addrs: map[string]string{"a": proxy.Addr, "b": testenv.StartRedis(t).Addr}, HeartbeatFrequency: 20 * time.Millisecond})
	guard := testenv.NewGuard(t, redisstore.New(ring, redisstore.Config{}), dedup.Config{})
	for i := range 20 {
		require.NoError(t, do(t, guard, fmt.Sprint(i)))
	}
	proxy.Down.Store(true)
	proxy.Cut()
	testenv.AwaitCount(t, "the Ring to notice", 1, func() int { return 2 - ring.Len() })
	startedLate := testenv.NewGuard(t, redisstore.New(ring, redisstore.Config{}), dedup.Config{})
	for i := range 20 {
		err := do(t, guard, fmt.Sprint(i))
		require.ErrorIs(t, err, dedup.ErrUnavailable)
		require.ErrorContains(t, err, "is down")
		require.NotContains(t, err.Error(), "SetAddrs")
	}
	require.ErrorIs(t, do(t, startedLate, "new"), dedup.ErrUnavailable)

	proxy.Down.Store(false)
	testenv.AwaitCount(t, "the shard to return", 2, ring.Len)
	require.NoError(t, do(t, guard, "new"))
	require.NoError(t, do(t, startedLate, "new"))
}

func TestRingWhoseShardsChangeRunsNothingAgain(t *testing.T) {
	t.Parallel()
	a, b, c := testenv.StartRedis(t).Addr, testenv.StartRedis(t).Addr, testenv.StartRedis(t).Addr
	original := map[string]string{"a": a, "b": b}
	for name, changed := range map[string]map[string]string{
		"grown":    {"a": a, "b": b, "c": c},
		"shrunk":   {"a": a},
		"emptied":  {},
		"replaced": {"a": a, "b": c},
		"renamed":  {"a": a, "c": b},
		"swapped":  {"a": b, "b": a},
	} {
		t.Run(name, func(t *testing.T) {
			ring := newRing(t, &redis.RingOptions{Addrs: original})
			guard := testenv.NewGuard(t, redisstore.New(struct{ *redis.Ring }{ring}, redisstore.Config{}), dedup.Config{})
			var effects testenv.Ledger
			deliver := func(check func(error)) {
				for i := range 30 {
					key := fmt.Sprint(i)
					_, err := guard.Do(t.Context(), dedup.Call{Key: key}, func(context.Context) ([]byte, error) {
						effects.Add(key)
						return nil, nil
					})
					check(err)
				}
			}
			deliver(func(err error) { require.NoError(t, err) })

			ring.SetAddrs(changed)
			deliver(func(err error) {
				require.ErrorIs(t, err, dedup.ErrUnavailable)
				require.ErrorContains(t, err, "SetAddrs")
			})

			ring.SetAddrs(original)
			deliver(func(err error) { require.NoError(t, err) })
			assert.Empty(t, effects.Doubled())
		})
	}
}

func TestRingMayGetItsFirstShardsLate(t *testing.T) {
	t.Parallel()
	ring := newRing(t, &redis.RingOptions{})
	guard := testenv.NewGuard(t, redisstore.New(ring, redisstore.Config{}), dedup.Config{})
	require.ErrorIs(t, do(t, guard, "a"), dedup.ErrUnavailable)
	ring.SetAddrs(map[string]string{"a": testenv.StartRedis(t).Addr})
	require.NoError(t, do(t, guard, "a"))
}
