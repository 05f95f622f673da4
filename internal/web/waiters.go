package web

import (
	"sync/atomic"
	"time"

	"github.com/watermilldedup/watermill-dedup/dedup"
)

// DefaultMaxWaiters is how many requests may wait in one middleware.
const DefaultMaxWaiters = 1024

// Waiters bounds the requests that may wait for another with the same key. A
// request counts from when it asks for its key until it has it, or has an answer.
type Waiters struct {
	Max  int
	Wait time.Duration

	count atomic.Int64
}

// Place is a request's place among the waiters.
type Place struct {
	// Wait is how long the request may wait. Past the bound it is dedup.NoWait.
	Wait time.Duration
	in   *Waiters
}

// Enter returns a place, which must be left.
func (w *Waiters) Enter() Place {
	if w.count.Add(1) > int64(w.Max) {
		w.count.Add(-1)
		return Place{Wait: dedup.NoWait}
	}
	return Place{Wait: w.Wait, in: w}
}

// Leave gives the place back. A second call does nothing.
func (p *Place) Leave() {
	if p.in != nil {
		p.in.count.Add(-1)
		p.in = nil
	}
}
