package dedup

import (
	"sync"
	"time"
)

const (
	// youth is the longest that work runs before it gets a renewal timer.
	youth = 50 * time.Millisecond
	// Only work whose first renewal is at least this far off waits for its timer.
	youthLimit = 10 * youth
)

// youngWork is the work that has no renewal timer yet. Most work ends within a
// moment, and one timer for all of it is much cheaper than one each.
type youngWork struct {
	mu       sync.Mutex
	attempts []*attempt // nil where one has ended
}

func (y *youngWork) add(a *attempt) (place int) {
	y.mu.Lock()
	defer y.mu.Unlock()
	if y.attempts = append(y.attempts, a); len(y.attempts) == 1 {
		time.AfterFunc(youth, y.age)
	}
	return len(y.attempts) - 1
}

func (y *youngWork) remove(a *attempt, place int) {
	y.mu.Lock()
	defer y.mu.Unlock()
	if place < len(y.attempts) && y.attempts[place] == a {
		y.attempts[place] = nil
	}
}

func (y *youngWork) age() {
	y.mu.Lock()
	attempts := y.attempts
	y.attempts = nil
	y.mu.Unlock()
	for _, a := range attempts {
		if a != nil {
			a.startTimer()
		}
	}
}
