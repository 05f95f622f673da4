package memstore_test

import (
	"bytes"
	"log/slog"
	"math"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
	"weak"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/memstore"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

var discard = slog.New(slog.DiscardHandler)

func apply(t *testing.T, store *memstore.Store, op dedup.Op) dedup.Reply {
	replies, _ := store.Apply(t.Context(), []dedup.Op{op})
	return replies[0]
}

// idOf returns an ID whose key is as long as a UUID.
func idOf(n int) dedup.ID {
	return dedup.ID{Namespace: "billing", Scope: "orders", Key: "00000000-0000-0000-0000-" + strconv.Itoa(1e11+n)}
}

func complete(n int, ttl time.Duration, resultSize int) dedup.Op {
	return dedup.Op{Verb: dedup.Complete, ID: idOf(n), Owner: dedup.Owner{1}, TTL: ttl, Data: make([]byte, resultSize)}
}

// fill completes keys until it has stored count or is refused, and returns how many it stored.
func fill(t *testing.T, store *memstore.Store, count, resultSize int) int {
	for n := range count {
		if err := apply(t, store, complete(n, time.Hour, resultSize)).Err; err != nil {
			require.ErrorIs(t, err, memstore.ErrFull)
			return n
		}
	}
	return count
}

func liveHeap() int {
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

func TestMemoryFollowsTheKeysAndComesBackWithoutTraffic(t *testing.T) {
	const small = 256 << 10
	many := 1_100_000
	if testenv.Soak {
		many = 10_000_000
	}
	for _, c := range []struct{ keys, resultSize, perKey int }{{100, 0, 0}, {many, 0, 25}, {100_000, 32, 160}} {
		synctest.Test(t, func(t *testing.T) {
			before := liveHeap()
			store := memstore.New(memstore.Config{Logger: discard})
			// A record that outlives the others must not put off their sweep.
			require.True(t, apply(t, store, complete(-1, 100*time.Hour, 0)).Applied)
			require.Equal(t, c.keys, fill(t, store, c.keys, c.resultSize))
			assert.Less(t, liveHeap()-before, small+c.keys*c.perKey, "%+v", c)

			time.Sleep(time.Hour + time.Minute)
			assert.Less(t, liveHeap()-before, small, "%+v, after the retention", c)
			assert.Equal(t, dedup.Done, apply(t, store, dedup.Op{Verb: dedup.Read, ID: idOf(-1)}).Record.State)
		})
	}
}

func TestResultsAreBoundedByDefault(t *testing.T) {
	before := liveHeap()
	store := memstore.New(memstore.Config{Logger: discard})
	assert.Greater(t, fill(t, store, 100_000, 4096), 60_000)
	assert.Less(t, liveHeap()-before, 257<<20)
	runtime.KeepAlive(store)
}

func TestMaxBytesCountsKeysAndResults(t *testing.T) {
	for _, resultSize := range []int{0, 64} {
		store := memstore.New(memstore.Config{MaxBytes: 50 * (36 + resultSize), Logger: discard})
		assert.Equal(t, 50, fill(t, store, 100, resultSize))
	}
}

func TestMaxKeysIsExactAmongManyCallers(t *testing.T) {
	store := memstore.New(memstore.Config{MaxKeys: 5000, Logger: discard})
	var stored atomic.Int64
	var wg sync.WaitGroup
	for caller := range 8 {
		wg.Go(func() {
			for n := range 700 {
				if apply(t, store, complete(caller*700+n, time.Hour, 0)).Applied {
					stored.Add(1)
				}
			}
		})
	}
	wg.Wait()
	assert.EqualValues(t, 5000, stored.Load())
}

func TestWarnsWellBeforeItIsFull(t *testing.T) {
	for _, config := range []memstore.Config{{MaxKeys: 100}, {MaxBytes: 3600}} {
		synctest.Test(t, func(t *testing.T) {
			var log bytes.Buffer
			config.Logger = slog.New(slog.NewTextHandler(&log, nil))
			store := memstore.New(config)
			fill(t, store, 74, 0)
			assert.Empty(t, log.String())

			fill(t, store, 90, 0)
			assert.Equal(t, 1, strings.Count(log.String(), "nearly full"))
			assert.Contains(t, log.String(), "percent=75")

			time.Sleep(2 * time.Minute)
			fill(t, store, 90, 0)
			assert.Equal(t, 2, strings.Count(log.String(), "nearly full"))
		})
	}
}

func TestNoRecordEndsEarly(t *testing.T) {
	for _, ttl := range []time.Duration{1500 * time.Microsecond, 24 * time.Hour, 100 * 365 * 24 * time.Hour} {
		synctest.Test(t, func(t *testing.T) {
			store := memstore.New(memstore.Config{})
			state := func(n int) dedup.State { return apply(t, store, dedup.Op{Verb: dedup.Read, ID: idOf(n)}).Record.State }
			time.Sleep(time.Second + 700*time.Microsecond)
			apply(t, store, complete(0, ttl, 0))
			apply(t, store, complete(1, math.MaxInt64, 0))

			time.Sleep(ttl - 1)
			assert.Equal(t, dedup.Done, state(0), ttl)
			time.Sleep(time.Millisecond)
			assert.Equal(t, dedup.Absent, state(0), ttl)
			assert.Equal(t, dedup.Done, state(1), ttl)
		})
	}
}

func TestDroppedStoreIsCollected(t *testing.T) {
	store := memstore.New(memstore.Config{})
	fill(t, store, 10, 0)
	dropped := weak.Make(store)
	runtime.GC()
	assert.Nil(t, dropped.Value())
}

func TestNegativeLimitsAreRefused(t *testing.T) {
	for _, config := range []memstore.Config{{MaxKeys: -1}, {MaxBytes: -1}} {
		_, err := dedup.New(memstore.New(config), dedup.Config{Namespace: "billing"})
		assert.ErrorContains(t, err, "must not be negative")
	}
}
