package dedup

import (
	"context"
	"strconv"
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

// The pause between tries at kept completions: while any is urgent, and for those
// that a working store has refused.
const (
	urgentPause  = 300 * time.Millisecond
	refusedPause = 5 * time.Second
)

// completions is the work that has finished in this process, and that the store
// does not yet have as done. An attempt that wins a claim looks here before it
// runs, so such work never runs here again.
//
// A completion is added once its claim might expire before it is stored. If its
// attempt gives up on it, it is kept, and stored in the background.
type completions struct {
	guard  *Guard
	flight singleflight.Group
	size   atomic.Int64 // of byID, which is nearly always empty
	urgent atomic.Int64 // how many are offered before each claim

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
	// grants claims. One that fails even then, as on a shard that is down, must
	// not delay other keys.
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
	s.size.Store(int64(len(s.byID)))
	return c
}

func (s *completions) find(id ID) *completion {
	if s.size.Load() == 0 {
		return nil
	}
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
	s.size.Store(int64(len(s.byID)))
}

// keep has c stored in the background, if there is room for it.
func (s *completions) keep(c *completion) {
	if !s.tryKeep(c) {
		s.remove(c)
		s.logLost(1, "there is no room for more")
	}
}

func (s *completions) logLost(count int, why string) {
	s.guard.config.Logger.Error("dedup: completions that the store lacks were given up, so duplicates would run again",
		"namespace", s.guard.config.Namespace, "count", count, "because", why)
}

func (s *completions) tryKeep(c *completion) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.byID[c.id] != c {
		return true // It was stored, replaced or forgotten meanwhile.
	}
	if len(s.kept) >= maxKept || s.keptBytes+len(c.data) > maxKeptBytes {
		return false
	}
	s.kept[c] = struct{}{}
	s.keptBytes += len(c.data)
	c.urgent = true
	s.urgent.Add(1)
	if !s.retrying {
		s.retrying = true
		s.guard.background(s.retry)
	}
	return true
}

// unkeep undoes keep, if that was called for c. s.mu is held.
func (s *completions) unkeep(c *completion) {
	if _, kept := s.kept[c]; kept {
		delete(s.kept, c)
		s.keptBytes -= len(c.data)
		s.endUrgency(c)
	}
}

// endUrgency stops c from being offered before each claim. s.mu is held.
func (s *completions) endUrgency(c *completion) {
	if c.urgent {
		c.urgent = false
		s.urgent.Add(-1)
	}
}

// beforeClaim offers the urgent completions, so that other processes learn of
// them before this one takes more work. If the store is still down, the claim
// fails too.
func (s *completions) beforeClaim(stop <-chan struct{}) {
	if s.urgent.Load() > 0 {
		s.offerAll(true, stop)
	}
}

// afterClaim is for a claim that was won. The store may have come back just
// now, so what is still urgent gets one more offer.
func (s *completions) afterClaim(stop <-chan struct{}) {
	if s.urgent.Load() == 0 {
		return
	}
	urgent := s.snapshot(true)
	s.offerAll(true, stop)
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, c := range urgent {
		s.endUrgency(c)
	}
}

// retry runs until nothing is kept, or the Guard is closed.
func (s *completions) retry() {
	for s.keepRetrying() {
		pause := refusedPause
		if s.urgent.Load() > 0 {
			pause = urgentPause
		}
		select {
		case <-time.After(pause):
			s.offerAll(false, s.guard.closing)
		case <-s.guard.closing:
			s.offerAll(false, nil)
			s.giveUp()
		}
	}
}

func (s *completions) keepRetrying() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.retrying = len(s.kept) > 0
	return s.retrying
}

func (s *completions) giveUp() {
	lost := s.snapshot(false)
	for _, c := range lost {
		s.remove(c)
	}
	if len(lost) > 0 {
		s.logLost(len(lost), "the Guard was closed")
	}
}

// offerAll offers kept completions to the store, and waits for that until stop
// closes. Concurrent callers share one offer.
func (s *completions) offerAll(onlyUrgent bool, stop <-chan struct{}) {
	offered := s.flight.DoChan(strconv.FormatBool(onlyUrgent), func() (any, error) {
		// After one failure the rest wait for the next offer, or a store that hangs
		// would cost a timeout for each batch.
		group, failed := errgroup.WithContext(context.Background())
		group.SetLimit(maxBatchOps)
		for _, c := range s.snapshot(onlyUrgent) {
			if failed.Err() == nil {
				group.Go(func() error { return s.offer(c) })
			}
		}
		return nil, group.Wait()
	})
	select {
	case <-offered:
	case <-stop:
	}
}

func (s *completions) snapshot(onlyUrgent bool) (kept []*completion) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for c := range s.kept {
		if c.urgent || !onlyUrgent {
			kept = append(kept, c)
		}
	}
	return kept
}

// offer tries to store c. It stays while another owner holds its key, as that
// owner may yet fail.
func (s *completions) offer(c *completion) error {
	if time.Now().After(c.expires) {
		s.remove(c)
		return nil
	}
	reply := s.guard.batcher.do(Op{Verb: Complete, ID: c.id, Owner: c.owner, TTL: c.ttl(), Data: c.data})
	if !reply.Applied && reply.Err == nil {
		reply = s.guard.batcher.do(Op{Verb: Read, ID: c.id})
	}
	if reply.Applied || reply.Record.State == Done {
		s.remove(c)
	}
	return reply.Err
}
