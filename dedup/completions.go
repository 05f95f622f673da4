package dedup

import (
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/singleflight"
)

// No new work starts while the store is down, so an outage leaves about as many
// completions as there were handlers. The limits are for a store that takes
// claims and refuses completions.
const (
	maxKept      = 100_000
	maxKeptBytes = 64 << 20
)

// The pause between tries at kept completions: while the store is down, and for
// those that a working store has refused.
const (
	outagePause  = 300 * time.Millisecond
	refusedPause = 5 * time.Second
)

// completions is the work that has finished in this process, and that the store
// does not yet have as done. An attempt that wins a claim looks here before it
// runs, so such work never runs here again.
//
// A completion is added before it is first sent, as its claim can expire while
// that call hangs. If its attempt gives up on it, it is kept, and stored in the
// background.
type completions struct {
	guard  *Guard
	flight singleflight.Group
	urgent atomic.Int64 // how many hold up new claims

	mu        sync.Mutex
	byID      map[ID]*completion
	kept      map[*completion]struct{}
	keptBytes int
	retrying  bool // whether the background goroutine runs
}

type completion struct {
	id      ID
	owner   Owner
	data    []byte
	expires time.Time
	// urgent is set from when it is kept until it has been offered to a store that
	// answers. One that such a store refuses must not hold up other keys for ever.
	urgent bool
}

// ttl is what is left of the retention.
func (c *completion) ttl() time.Duration { return max(time.Until(c.expires), time.Millisecond) }

func (s *completions) add(op Op) *completion {
	c := &completion{id: op.ID, owner: op.Owner, data: op.Data, expires: time.Now().Add(op.TTL)}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.byID == nil {
		s.byID, s.kept = map[ID]*completion{}, map[*completion]struct{}{}
	}
	if len(s.kept) > 0 {
		s.unkeep(s.byID[c.id])
	}
	s.byID[c.id] = c
	return c
}

func (s *completions) find(id ID) *completion {
	s.mu.Lock()
	defer s.mu.Unlock()
	if c := s.byID[id]; c != nil && time.Now().Before(c.expires) {
		return c
	}
	return nil
}

func (s *completions) remove(c *completion) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.unkeep(c)
	if s.byID[c.id] == c {
		delete(s.byID, c.id)
	}
}

// keep has c stored in the background, if there is room for it.
func (s *completions) keep(c *completion) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.byID[c.id] != c {
		return // It was stored, replaced or forgotten meanwhile.
	}
	if len(s.kept) >= maxKept || s.keptBytes+len(c.data) > maxKeptBytes {
		delete(s.byID, c.id)
		return
	}
	s.kept[c] = struct{}{}
	s.keptBytes += len(c.data)
	c.urgent = true
	s.urgent.Add(1)
	if !s.retrying {
		s.retrying = true
		s.guard.background(s.retry)
	}
}

// unkeep undoes keep, if that was called for c. s.mu is held.
func (s *completions) unkeep(c *completion) {
	if _, kept := s.kept[c]; kept {
		delete(s.kept, c)
		s.keptBytes -= len(c.data)
		s.endUrgency(c)
	}
}

// endUrgency stops c from holding up new claims. s.mu is held.
func (s *completions) endUrgency(c *completion) {
	if c.urgent {
		c.urgent = false
		s.urgent.Add(-1)
	}
}

// recordFirst stores the urgent completions, so that other processes learn of
// them before this one takes more work. It returns ErrUnavailable if it cannot.
func (s *completions) recordFirst(stop <-chan struct{}) error {
	if s.urgent.Load() == 0 {
		return nil
	}
	return s.offerAll(stop)
}

// retry runs until nothing is kept, or the Guard is closed.
func (s *completions) retry() {
	for closed := false; s.keepRetrying(closed); {
		pause := refusedPause
		if s.urgent.Load() > 0 {
			pause = outagePause
		}
		select {
		case <-time.After(pause):
		case <-s.guard.closing:
			closed = true
		}
		if closed {
			_ = s.offerAll(nil)
		} else {
			_ = s.offerAll(s.guard.closing)
		}
	}
}

func (s *completions) keepRetrying(closed bool) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.retrying = len(s.kept) > 0 && !closed
	return s.retrying
}

// offerAll offers every kept completion to the store. Concurrent callers share one offer.
func (s *completions) offerAll(stop <-chan struct{}) error {
	offered := s.flight.DoChan("", func() (any, error) {
		kept := s.snapshot()
		if len(kept) == 0 {
			return nil, nil
		}
		// A read tells a store that is down from one that refuses a completion.
		if probe := s.guard.batcher.do(Op{Verb: Read, ID: kept[0].id}); errors.Is(probe.Err, ErrUnavailable) {
			return nil, probe.Err
		}
		var group errgroup.Group
		group.SetLimit(maxBatchOps)
		for _, c := range kept {
			group.Go(func() error {
				s.offer(c)
				return nil
			})
		}
		return nil, group.Wait()
	})
	select {
	case result := <-offered:
		return result.Err
	case <-stop:
		return errNoAnswerYet
	}
}

func (s *completions) snapshot() []*completion {
	s.mu.Lock()
	defer s.mu.Unlock()
	kept := make([]*completion, 0, len(s.kept))
	for c := range s.kept {
		kept = append(kept, c)
	}
	return kept
}

// offer tries to store c. It stays while another owner holds its key, as that
// owner may yet fail.
func (s *completions) offer(c *completion) {
	needed := time.Now().Before(c.expires)
	if needed {
		reply := s.guard.batcher.do(Op{Verb: Complete, ID: c.id, Owner: c.owner, TTL: c.ttl(), Data: c.data})
		if !reply.Applied && reply.Err == nil {
			reply = s.guard.batcher.do(Op{Verb: Read, ID: c.id})
		}
		needed = !reply.Applied && reply.Record.State != Done
	}
	if !needed {
		s.remove(c)
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.endUrgency(c)
}
