package memstore

import (
	"sync"
	"sync/atomic"
	"time"
	"weak"
)

// A sweep may read every slot, so sweeps are further apart in a larger store:
// eleven seconds at ten million keys.
const (
	sweepPause       = time.Second
	sweepPausePerKey = time.Microsecond
)

// sweeper clears a Store's expired records, whether or not it is in use. Its
// timer is set only while a record is left to expire.
type sweeper struct {
	store weak.Pointer[Store] // weak, or the timer would keep a dropped Store for the retention
	quota *quota

	mu    sync.Mutex
	timer *time.Timer
	due   atomic.Int64 // on the Store's clock; written under mu
}

func newSweeper(s *Store) *sweeper {
	w := &sweeper{store: weak.Make(s), quota: s.quota}
	w.due.Store(int64(never))
	return w
}

// schedule sees to it that a sweep comes soon after expires.
func (w *sweeper) schedule(expires, now time.Duration) {
	due := max(expires, now+sweepPause+sweepPausePerKey*time.Duration(w.quota.keys.Load()))
	if int64(due) >= w.due.Load() {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	due = min(due, time.Duration(w.due.Load())) // Another caller may have asked for sooner.
	w.due.Store(int64(due))
	if w.timer != nil {
		w.timer.Stop()
	}
	w.timer = time.AfterFunc(due-now, w.sweep)
}

func (w *sweeper) sweep() {
	s := w.store.Value()
	if s == nil {
		return
	}
	// From here on, a record that is written behind the sweep schedules the next.
	w.mu.Lock()
	w.due.Store(int64(never))
	w.mu.Unlock()

	soonest := never
	for i := range s.shards {
		soonest = min(soonest, s.shards[i].sweep(s))
	}
	w.schedule(soonest, s.now())
}
