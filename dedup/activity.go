package dedup

import (
	"sync/atomic"

	"golang.org/x/sys/cpu"
)

// closedBit is set in an activity's count once it is closed.
const closedBit = 1 << 62

// activity counts the work that a Guard's Close waits on.
type activity struct {
	_     cpu.CacheLinePad
	count atomic.Int64
	idle  chan struct{} // closed once the activity is closed, and no work is left
}

// enter counts one piece of work, unless the activity is closed.
func (a *activity) enter() bool {
	for {
		count := a.count.Load()
		if count&closedBit != 0 {
			return false
		}
		if a.count.CompareAndSwap(count, count+1) {
			return true
		}
	}
}

// add counts more work for a caller that has entered, even after close.
func (a *activity) add() { a.count.Add(1) }

func (a *activity) leave() {
	if a.count.Add(-1) == closedBit {
		close(a.idle)
	}
}

// close must be called only once.
func (a *activity) close() {
	if a.count.Add(closedBit) == closedBit {
		close(a.idle)
	}
}
