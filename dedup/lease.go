package dedup

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/watermilldedup/watermill-dedup/internal/usercode"
)

// A lease is renewed each time a tenth of it is used, and given up with a tenth
// left, so that the work can stop before a successor starts. Work so survives an
// outage of the eight tenths between, less one pause between tries.
const (
	renewalsPerLease = 10
	triesPerLease    = 100
)

// maxOverrun is the longest that a handler gets to return after MaxRun, before
// its subscriber is told that it is stuck.
const maxOverrun = 10 * time.Second

var errStuck = Permanent(fmt.Errorf("%w, and did not return when it was cancelled", ErrRanTooLong))

// lease is the local view of a claim. It is counted from before the request
// that won or renewed it, so it never ends later than the store's.
type lease struct {
	ttl   time.Duration
	index int // in the Guard's sharedTimer

	mu      sync.Mutex // orders the timer and the end of the work
	expires time.Time
	started time.Time
	timer   *time.Timer
	running bool
	lost    error
}

func (a *attempt) startRenewing() {
	l := &a.lease
	l.mu.Lock()
	l.started = time.Now()
	l.running = true
	l.timer = nil
	share := a.untilRenewal(l.started) >= minSharedRenewal
	l.mu.Unlock()
	if share {
		l.index = a.guard.sharedTimer.add(a)
	} else {
		a.startTimer()
	}
}

func (a *attempt) startTimer() {
	l := &a.lease
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.running && l.timer == nil {
		l.timer = time.AfterFunc(a.untilRenewal(time.Now()), a.renew)
	}
}

// stopRenewing returns how long the work ran, and why the lease was lost if it was.
func (a *attempt) stopRenewing() (ran time.Duration, lost error) {
	l := &a.lease
	a.guard.sharedTimer.remove(a, l.index)
	l.mu.Lock()
	defer l.mu.Unlock()
	l.running = false
	if l.timer != nil {
		l.timer.Stop()
	}
	return time.Since(l.started), l.lost
}

// untilRenewal is the time until the next renewal is due, or MaxRun is used.
func (a *attempt) untilRenewal(now time.Time) time.Duration {
	l := &a.lease
	renewed := l.expires.Add(-l.ttl)
	return min(l.ttl/renewalsPerLease-now.Sub(renewed), a.guard.config.MaxRun-now.Sub(l.started))
}

// renew extends the claim once and sets the timer for the next time.
func (a *attempt) renew() {
	l := &a.lease
	l.mu.Lock()
	started, giveUp := l.started, l.expires.Add(-l.ttl/renewalsPerLease)
	l.mu.Unlock()

	sent := time.Now()
	if sent.Sub(started) >= a.guard.config.MaxRun {
		a.lose(ErrRanTooLong)
		return
	}
	ctx, cancel := context.WithDeadline(context.Background(), giveUp)
	defer cancel()
	reply, _ := a.guard.batcher.doUntil(ctx.Done(), a.op(Renew, l.ttl, nil))
	if !reply.Applied && reply.Err == nil {
		a.lose(ErrLeaseLost)
		return
	}
	if !reply.Applied && !time.Now().Before(giveUp) {
		// The cause is quoted, not wrapped, as ErrUnavailable promises that nothing ran.
		a.lose(fmt.Errorf("%w: %s", ErrLeaseLost, reply.Err.Error()))
		return
	}

	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case !l.running || l.lost != nil:
	case reply.Applied:
		l.expires = sent.Add(l.ttl)
		l.timer.Reset(a.untilRenewal(time.Now()))
	default:
		l.timer.Reset(min(l.ttl/triesPerLease, time.Until(giveUp)))
	}
}

// checkLease stops work whose lease has ended. After a pause of the whole
// process, the work may ask before the renewal timer has had its turn.
func (a *attempt) checkLease() {
	l := &a.lease
	l.mu.Lock()
	ended := l.running && time.Now().After(l.expires)
	l.mu.Unlock()
	if ended {
		a.lose(ErrLeaseLost)
	}
}

// lose cancels work that is still running, once.
func (a *attempt) lose(cause error) {
	l := &a.lease
	l.mu.Lock()
	first := l.running && l.lost == nil
	if first {
		l.lost = cause
		a.work.cancel(cause)
		a.watchForOverrun()
	}
	l.mu.Unlock()
	if first {
		a.alarm(LeaseLost, "the handler no longer holds its claim and was told to stop", cause)
	}
}

// watchForOverrun puts the timer, which has nothing more to renew, to telling the
// subscriber of a handler that does not return. That comes within half a lease
// of MaxRun, so before its claim expires. The lease's mutex is held.
func (a *attempt) watchForOverrun() {
	l, hook := &a.lease, a.wait.hook
	if hook == nil {
		return
	}
	if l.timer != nil {
		l.timer.Stop()
	}
	left := a.guard.config.MaxRun - time.Since(l.started)
	// The max guards against a MaxRun so long that the sum overflows.
	l.timer = time.AfterFunc(max(left, left+min(l.ttl/2, maxOverrun)), func() {
		usercode.Notify(a.guard.config.Logger, "the subscriber's hook", func() { hook.Overran(errStuck) })
	})
}

// reportLoss reports a loss found after the work, unless renewal already has.
func (a *attempt) reportLoss(text string) {
	if a.lease.lost == nil {
		a.alarm(LeaseLost, text, ErrLeaseLost)
	}
}
