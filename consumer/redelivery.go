package consumer

import (
	"errors"
	"sync"
	"sync/atomic"
	"time"
)

// A crash returns every prefetched message, so returns alone blame nobody: they
// only make a message a suspect. Suspects are delivered one at a time, and a
// return from there is counted as a crash.
const (
	suspectAfter = 3
	maxCrashes   = 4
)

const (
	// settleIn is how long a new session lets redeliveries arrive before it runs anything.
	settleIn = 50 * time.Millisecond
	// copyPatience is how long a redelivery waits for its copy.
	copyPatience = 1500 * time.Millisecond
)

var errCrashes = errors.New("the message was in hand each time its consumer crashed or lost its connection")

// diversions is the redeliveries that are being copied.
type diversions struct {
	pending atomic.Int32 // still within copyPatience
	overdue atomic.Int32
	gate    sync.RWMutex // read-locked by each that is pending
}

// divert moves a delivery that should not run as it is, and reports whether it did.
//
// A redelivery is copied first. That writes the return into its history, which
// a classic queue would not count, and gives the copy a whole delivery limit, at
// the end of which a quorum queue would drop it.
//
// But a broker that is short of memory takes no copies until its queues are
// drained. Then the redelivery runs as it is, and a late copy is a duplicate.
func (s *subscription) divert(j *job) bool {
	h, redelivered := &j.history, j.delivery.Redelivered
	if s.ordered {
		return false
	}
	if redelivered {
		h.Returns++
	}
	if j.lane == suspectLane {
		// The first after a reconnect is the one that went back with the old
		// connection, and this process has outlived that.
		if survived := j.session.resumed.Swap(false); redelivered && !survived {
			h.Crashes++
		}
	}
	target := s.Due()
	switch {
	case h.Crashes >= maxCrashes:
		s.busy.Go(func() { s.park(j, errCrashes) })
		return true
	case h.Returns >= suspectAfter && (redelivered || j.lane != suspectLane):
		target = s.Suspect()
	case !redelivered:
		return false
	}
	if s.diversions.overdue.Load() > 0 {
		return false
	}
	s.diversions.gate.RLock()
	s.diversions.pending.Add(1)
	s.busy.Go(func() {
		if s.copyInTime(j, target) {
			j.ack()
		} else {
			s.dispatch(j)
		}
	})
	return true
}

func (s *subscription) copyInTime(j *job, queue string) bool {
	d := &s.diversions
	defer d.gate.RUnlock()
	defer d.pending.Add(-1)
	out, err := j.copyTo(queue)
	if err != nil {
		return false
	}
	result := s.send(out)
	select {
	case err := <-result:
		return err == nil
	case <-time.After(copyPatience):
	}
	d.overdue.Add(1)
	go func() {
		defer d.overdue.Add(-1)
		if err := <-result; err != nil && !closed(s.stop) {
			s.log.Warn("consumer: a redelivery could not be copied, and ran in place", "error", err)
		}
	}()
	return false
}

// awaitDiversions returns once no redelivery depends on this process staying
// alive. Were a handler to crash it first, again and again, they would run
// through their delivery limit uncopied.
func (s *subscription) awaitDiversions() {
	if d := &s.diversions; d.pending.Load() > 0 {
		d.gate.Lock()
		defer d.gate.Unlock()
	}
}
