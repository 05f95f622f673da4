package dedup

import (
	"sync"
	"time"

	"golang.org/x/sys/cpu"
)

const (
	// sharedFor is the longest that work runs before it gets a timer of its own.
	sharedFor = 50 * time.Millisecond
	// Work whose first renewal is nearer than this gets its own timer at once.
	minSharedRenewal = 10 * sharedFor
)

// sharedTimer stands in for the renewal timers of work that has just started.
// Most work ends within a moment, and sharing a timer makes the middleware about
// 8% faster than one each.
type sharedTimer struct {
	_        cpu.CacheLinePad
	mu       sync.Mutex
	attempts []*attempt // nil where one has ended
}

// sharedTimer returns the timer that the attempt's random owner picks. With only one,
// every core would wait for its lock.
func (a *attempt) sharedTimer() *sharedTimer {
	timers := &a.guard.sharedTimers
	return &timers[int(a.owner[1])%len(timers)]
}

func (t *sharedTimer) add(a *attempt) (index int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.attempts = append(t.attempts, a)
	if len(t.attempts) == 1 {
		time.AfterFunc(sharedFor, t.startOwnTimers)
	}
	return len(t.attempts) - 1
}

func (t *sharedTimer) remove(a *attempt, index int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if index < len(t.attempts) && t.attempts[index] == a {
		t.attempts[index] = nil
	}
}

func (t *sharedTimer) startOwnTimers() {
	t.mu.Lock()
	attempts := t.attempts
	t.attempts = nil
	t.mu.Unlock()
	for _, a := range attempts {
		if a != nil {
			a.startTimer()
		}
	}
}
