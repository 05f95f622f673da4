package web

import (
	"context"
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

// Do calls do with how long it may wait, which is dedup.NoWait past the bound, and
// with work.
func (w *Waiters) Do(work Work, do func(time.Duration, Work) (dedup.Result, error)) (dedup.Result, error) {
	if w.count.Add(1) > int64(w.Max) {
		w.count.Add(-1)
		return do(dedup.NoWait, work)
	}
	waiting := true
	leave := func() {
		if waiting {
			waiting = false
			w.count.Add(-1)
		}
	}
	defer leave()
	return do(w.Wait, func(ctx context.Context) ([]byte, error) {
		leave()
		return work(ctx)
	})
}
