package memstore

import (
	"cmp"
	"context"
	"log/slog"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/usercode"
)

const (
	defaultMaxKeys = 11_000_000
	defaultMemory  = 256 << 20

	slotMemory   = 24  // a slot, and its share of the table's empty ones
	detailMemory = 104 // a detail, and its place in a map that has just doubled

	warnAtShare  = 0.75
	warnInterval = time.Minute
)

// quota counts what the shards hold against the Store's limits.
type quota struct {
	maxKeys, maxBytes int64
	countsMemory      bool // bytes is the memory of the records, not the size of keys and results
	logger            *slog.Logger
	warnings          *rate.Limiter

	keys, bytes atomic.Int64
}

func newQuota(config Config) *quota {
	return &quota{
		maxKeys:      int64(cmp.Or(config.MaxKeys, defaultMaxKeys)),
		maxBytes:     int64(cmp.Or(config.MaxBytes, defaultMemory)),
		countsMemory: config.MaxBytes == 0,
		logger:       usercode.Logger(config.Logger),
		warnings:     rate.NewLimiter(rate.Every(warnInterval), 1),
	}
}

// cost is what a record counts for against maxBytes.
func (q *quota) cost(keyLen int, record dedup.Record) int64 {
	switch {
	case record.State == dedup.Absent:
		return 0
	case !q.countsMemory:
		return int64(keyLen + len(record.Data))
	case needsDetail(record):
		return int64(slotMemory + detailMemory + cap(record.Data))
	}
	return slotMemory
}

func (q *quota) full() bool { return q.keys.Load() >= q.maxKeys || q.bytes.Load() >= q.maxBytes }

// admit counts a new key, unless the store is full.
func (q *quota) admit() bool {
	for {
		keys := q.keys.Load()
		if keys >= q.maxKeys || q.bytes.Load() >= q.maxBytes {
			return false
		}
		if q.keys.CompareAndSwap(keys, keys+1) {
			return true
		}
	}
}

// release takes a key, and what its record cost, off the count.
func (q *quota) release(cost int64) {
	q.keys.Add(-1)
	q.bytes.Add(-cost)
}

func (q *quota) warnIfNearlyFull(ctx context.Context) {
	keys, bytes := q.keys.Load(), q.bytes.Load()
	share := max(float64(keys)/float64(q.maxKeys), float64(bytes)/float64(q.maxBytes))
	if share >= warnAtShare && q.warnings.Allow() {
		q.logger.WarnContext(ctx, "memstore: nearly full, and a full store holds every new message; "+
			"raise Config.MaxKeys or Config.MaxBytes, or shorten the retention",
			"percent", int(100*share), "keys", keys, "max_keys", q.maxKeys, "bytes", bytes, "max_bytes", q.maxBytes)
	}
}
