// Package memstore keeps records in the process's memory. It suits tests, and
// a single process whose messages do not outlive it: a restart forgets
// everything, and replicas do not see each other.
//
// In place of an ID it keeps 96 bits of its SipHash, under a random key. Among
// a billion keys, the chance that any two share a record is under one in a hundred billion.
package memstore

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"log/slog"
	"time"

	"github.com/dchest/siphash"

	"github.com/watermilldedup/watermill-dedup/dedup"
)

// ErrFull is returned for a new key while the store is at a limit. It refuses
// rather than forget a live record; room appears as records expire.
var ErrFull = errors.New("memstore: full; raise Config.MaxKeys or Config.MaxBytes, or shorten the retention")

// Config sets a Store's limits.
type Config struct {
	// MaxKeys is the most live records. Default 11,000,000, which is also about
	// all that the default memory limit holds, so set MaxBytes too for more.
	MaxKeys int
	// MaxBytes is the size of keys and results at which new keys are refused.
	// Work that holds a claim may still store its result. By default the limit is
	// on the memory that the records take instead, and is 256 MiB, which the
	// garbage collector's headroom makes about 512 MiB of the process's.
	MaxBytes int
	// Logger gets a warning each minute in which the store is used while it is
	// at least three quarters full. Default [slog.Default].
	Logger *slog.Logger
}

// Store is a [dedup.Store] in memory. A timer clears its expired records, but
// does not keep it from being collected, so it needs no closing.
type Store struct {
	secret  [2]uint64 // keeps whoever chooses the keys from making them collide
	epoch   time.Time
	quota   *quota
	sweeper *sweeper
	shards  [256]shard // one for each first byte of a hash
}

// New returns an empty Store.
func New(config Config) *Store {
	s := &Store{epoch: time.Now(), quota: newQuota(config)}
	_ = binary.Read(rand.Reader, binary.LittleEndian, &s.secret) // That reader never fails.
	s.sweeper = newSweeper(s)
	return s
}

// Validate implements [dedup.Validator].
func (s *Store) Validate() error {
	if s.quota.maxKeys < 0 || s.quota.maxBytes < 0 {
		return errors.New("memstore: Config.MaxKeys and Config.MaxBytes must not be negative")
	}
	return nil
}

// InProcess tells the Guard that batching would gain nothing.
func (*Store) InProcess() bool { return true }

// Apply implements [dedup.Store].
func (s *Store) Apply(ctx context.Context, ops []dedup.Op) ([]dedup.Reply, error) {
	replies := make([]dedup.Reply, len(ops))
	for i := range ops {
		replies[i] = s.apply(&ops[i])
	}
	s.quota.warnIfNearlyFull(ctx)
	return replies, nil
}

func (s *Store) apply(op *dedup.Op) dedup.Reply {
	home, tag := s.hash(op.ID)
	reply := s.shards[home].apply(s, tag, op)

	// Expired records must not keep a new key out, so a refusal stands only once
	// every shard has been cleared of them.
	for i := 0; reply.Err != nil && i < len(s.shards); i++ {
		s.shards[(home+i)%len(s.shards)].sweep(s)
		if !s.quota.full() {
			reply = s.shards[home].apply(s, tag, op)
		}
	}
	return reply
}

// hash returns the shard of id, and the tag that stands for id there.
func (s *Store) hash(id dedup.ID) (int, tag) {
	text := make([]byte, 0, 256)
	for _, part := range [...]string{id.Namespace, id.Scope, id.Key} {
		text = binary.AppendUvarint(text, uint64(len(part)))
		text = append(text, part...)
	}
	low, high := siphash.Hash128(s.secret[0], s.secret[1], text)
	return int(high >> 56), newTag(low, high)
}

// now reads the Store's clock, which is monotonic and starts at zero.
func (s *Store) now() time.Duration { return time.Since(s.epoch) }
