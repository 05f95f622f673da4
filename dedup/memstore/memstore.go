// Package memstore keeps records in the process's memory. It suits tests, and
// a single process whose messages do not outlive it: a restart forgets
// everything, and replicas do not see each other.
package memstore

import (
	"cmp"
	"container/heap"
	"context"
	"errors"
	"sync"
	"time"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/transition"
)

// ErrFull is returned for a new key while the store is at a limit. It refuses
// rather than forget a live record; room appears as records expire.
var ErrFull = errors.New("memstore: full; raise Config.MaxKeys or Config.MaxBytes, or shorten the retention")

// sweepPerOp is how many expired records an operation clears. Being above one,
// it outpaces new records without ever stalling a caller.
const sweepPerOp = 4

// Config sets a Store's limits.
type Config struct {
	// MaxKeys is the most live records. Default 1,000,000.
	MaxKeys int
	// MaxBytes is the size of keys and results at which new keys are refused.
	// Work that holds a claim may still store its result. Default 256 MiB.
	MaxBytes int
}

// Store is a [dedup.Store] in memory. It runs no goroutine and needs no closing.
type Store struct {
	config Config
	epoch  time.Time

	mu      sync.Mutex
	entries map[dedup.ID]*entry
	queue   expiryQueue
	bytes   int
}

// New returns an empty Store.
func New(config Config) *Store {
	config.MaxKeys = cmp.Or(config.MaxKeys, 1_000_000)
	config.MaxBytes = cmp.Or(config.MaxBytes, 256<<20)
	return &Store{config: config, epoch: time.Now(), entries: map[dedup.ID]*entry{}}
}

// InProcess tells the Guard that batching would gain nothing.
func (*Store) InProcess() {}

// Apply implements [dedup.Store].
func (s *Store) Apply(_ context.Context, ops []dedup.Op) ([]dedup.Reply, error) {
	replies := make([]dedup.Reply, len(ops))
	s.mu.Lock()
	defer s.mu.Unlock()
	now := time.Since(s.epoch)
	for i := range ops {
		replies[i] = s.apply(ops[i], now)
	}
	return replies, nil
}

func (s *Store) apply(op dedup.Op, now time.Duration) dedup.Reply {
	for n := 0; len(s.queue) > 0 && s.queue[0].expires <= now && (n < sweepPerOp || s.full()); n++ {
		s.remove(s.queue[0])
	}
	var found dedup.Record
	e := s.entries[op.ID]
	if e != nil && e.expires > now {
		found = dedup.Record{State: e.state, Owner: e.owner, Data: e.data, TTL: e.expires - now}
	}

	reply, next := transition.Apply(found, op)
	switch {
	case !reply.Applied:
	case next.State == dedup.Absent:
		s.remove(e)
	case e != nil:
		s.write(e, next, now)
		heap.Fix(&s.queue, e.index)
	case s.full():
		return dedup.Reply{Err: ErrFull}
	default:
		e = &entry{id: op.ID}
		s.entries[op.ID] = e
		s.bytes += len(op.ID.Key)
		s.write(e, next, now)
		heap.Push(&s.queue, e)
	}
	return reply
}

func (s *Store) full() bool {
	return len(s.entries) >= s.config.MaxKeys || s.bytes >= s.config.MaxBytes
}

func (s *Store) write(e *entry, r dedup.Record, now time.Duration) {
	s.bytes += len(r.Data) - len(e.data)
	e.state, e.owner, e.data, e.expires = r.State, r.Owner, r.Data, now+r.TTL
}

func (s *Store) remove(e *entry) {
	heap.Remove(&s.queue, e.index)
	delete(s.entries, e.id)
	s.bytes -= len(e.id.Key) + len(e.data)
}
