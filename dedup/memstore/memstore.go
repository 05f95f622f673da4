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
	queues  [2]expiryQueue // claims apart from done records, which they would all have to overtake
	bytes   int
}

// New returns an empty Store.
func New(config Config) *Store {
	config.MaxKeys = cmp.Or(config.MaxKeys, 1_000_000)
	config.MaxBytes = cmp.Or(config.MaxBytes, 256<<20)
	return &Store{config: config, epoch: time.Now(), entries: map[dedup.ID]*entry{}}
}

// InProcess tells the Guard that batching would gain nothing.
func (*Store) InProcess() bool { return true }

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
	for i := range s.queues {
		for q, n := &s.queues[i], 0; len(*q) > 0 && (*q)[0].expires <= now && (n < sweepPerOp || s.full()); n++ {
			s.remove((*q)[0])
		}
	}
	var found dedup.Record
	e := s.entries[op.ID]
	if e != nil && e.expires > now {
		found = dedup.Record{State: e.state, Owner: e.owner, Data: e.data, TTL: e.expires - now}
	}

	reply, next := transition.Apply(found, op)
	switch {
	case !reply.Applied:
		return reply
	case next.State == dedup.Absent:
		s.remove(e)
		return reply
	case e != nil:
		heap.Remove(s.queueOf(e), e.index)
	case s.full():
		return dedup.Reply{Err: ErrFull}
	default:
		e = &entry{id: op.ID}
		s.entries[op.ID] = e
		s.bytes += len(op.ID.Key)
	}
	s.bytes += len(next.Data) - len(e.data)
	e.state, e.owner, e.data, e.expires = next.State, next.Owner, next.Data, now+next.TTL
	heap.Push(s.queueOf(e), e)
	return reply
}

func (s *Store) queueOf(e *entry) *expiryQueue { return &s.queues[e.state-dedup.Claimed] }

func (s *Store) full() bool {
	return len(s.entries) >= s.config.MaxKeys || s.bytes >= s.config.MaxBytes
}

func (s *Store) remove(e *entry) {
	heap.Remove(s.queueOf(e), e.index)
	delete(s.entries, e.id)
	s.bytes -= len(e.id.Key) + len(e.data)
}
