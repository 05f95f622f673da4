package consumer

import (
	"cmp"
	"slices"
	"sync"
	"time"
)

// ackDelay is how long acks wait for company once none is going out.
const ackDelay = 10 * time.Millisecond

// acks gathers one channel's acks.
//
// A multiple-ack covers every earlier tag, so it is sent only for an unbroken
// run of finished deliveries. Those beyond a gap wait briefly for it to close
// and are then acked singly, so a slow handler holds up no other.
type acks struct {
	// Neither may block.
	send     func(tag uint64, multiple bool)
	sendNack func(tag uint64)

	mu       sync.Mutex
	gather   int       // the length of a run that is worth an ack
	held     bool      // nothing goes out before release
	open     []openTag // every tag up to highest that is not yet acked, in order
	highest  uint64
	finished int // of the open tags
	run      int // of those, how many come before the first that is not
	timer    *time.Timer
	armed    bool
}

type openTag struct {
	tag      uint64
	finished bool
}

// finish marks a delivery as one to ack.
func (a *acks) finish(tag uint64) {
	a.mu.Lock()
	defer a.mu.Unlock()
	i := a.find(tag)
	a.open[i].finished = true
	a.finished++
	a.extendRun()
	if a.held {
		return
	}
	if a.run >= a.gather {
		a.ackRun()
	}
	if a.finished >= 4*a.gather {
		a.ackRun()
		a.ackSingly()
	}
	if a.finished == 0 || a.armed {
		return
	}
	a.armed = true
	if a.timer == nil {
		a.timer = time.AfterFunc(ackDelay, a.flush)
	} else {
		a.timer.Reset(ackDelay)
	}
}

// requeue sends a delivery back to its queue.
func (a *acks) requeue(tag uint64) {
	a.mu.Lock()
	defer a.mu.Unlock()
	i := a.find(tag)
	a.open = slices.Delete(a.open, i, i+1)
	a.extendRun()
	a.sendNack(tag)
}

// find returns the index of tag among the open ones, adding it if it is new.
func (a *acks) find(tag uint64) int {
	for a.highest < tag {
		a.highest++
		a.open = append(a.open, openTag{tag: a.highest})
	}
	i, _ := slices.BinarySearchFunc(a.open, tag, func(o openTag, tag uint64) int { return cmp.Compare(o.tag, tag) })
	return i
}

// setGather sets how long a run must be to be acked at once.
func (a *acks) setGather(n int) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.gather = max(n, 1)
}

// hold keeps acks back, and with them the next delivery, or lets them go again.
func (a *acks) hold(held bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.held = held
}

// flush acks everything that is finished.
func (a *acks) flush() {
	a.mu.Lock()
	defer a.mu.Unlock()
	if !a.held {
		a.ackRun()
		a.ackSingly()
	}
}

func (a *acks) extendRun() {
	for a.run < len(a.open) && a.open[a.run].finished {
		a.run++
	}
}

func (a *acks) ackRun() {
	if a.run == 0 {
		return
	}
	a.send(a.open[a.run-1].tag, a.run > 1)
	a.open = slices.Delete(a.open, 0, a.run)
	a.finished -= a.run
	a.run = 0
	a.armed = false
}

// ackSingly acks what has finished beyond a gap. It follows ackRun.
func (a *acks) ackSingly() {
	a.open = slices.DeleteFunc(a.open, func(o openTag) bool {
		if o.finished {
			a.send(o.tag, false)
		}
		return o.finished
	})
	a.finished = 0
	a.armed = false
}
