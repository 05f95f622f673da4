package dedup

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"
)

// lease is the local view of a claim. It is counted from before the request
// that won or renewed it, so it never ends later than the store's.
type lease struct {
	ttl   time.Duration
	place int // among the Guard's young work

	mu      sync.Mutex // orders the renewal timer and the end of the work
	expires time.Time
	started time.Time
	timer   *time.Timer
	running bool
	lost    error
}

func (a *attempt) startRenewing() {
	l := &a.lease
	l.mu.Lock()
	l.started, l.running, l.timer = time.Now(), true, nil
	young := a.untilRenewal(l.started) >= youthLimit
	l.mu.Unlock()
	if young {
		l.place = a.guard.young.add(a)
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
	a.guard.young.remove(a, l.place)
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.running = false; l.timer != nil {
		l.timer.Stop()
	}
	return time.Since(l.started), l.lost
}

// untilRenewal is the time until a third of the lease is used, or MaxRun is.
func (a *attempt) untilRenewal(now time.Time) time.Duration {
	l := &a.lease
	return min(l.expires.Sub(now)-l.ttl/3*2, a.guard.config.MaxRun-now.Sub(l.started))
}

// renew extends the claim once and sets the timer for the next time. It gives
// up with a tenth of the lease left, so that the work can stop before a
// successor starts.
func (a *attempt) renew() {
	l := &a.lease
	l.mu.Lock()
	giveUp := l.expires.Add(-l.ttl / 10)
	l.mu.Unlock()

	sent := time.Now()
	var reply Reply
	var lost error
	if sent.Sub(l.started) >= a.guard.config.MaxRun {
		lost = ErrRanTooLong
	} else {
		ctx, cancel := context.WithDeadline(context.Background(), giveUp)
		reply, _ = a.guard.batcher.doUntil(ctx.Done(), a.op(Renew, l.ttl, nil))
		cancel()
		switch {
		case reply.Applied:
		case reply.Err == nil:
			lost = ErrLeaseLost
		case !time.Now().Before(giveUp):
			lost = fmt.Errorf("%w: %s", ErrLeaseLost, reply.Err.Error()) // not ErrUnavailable, which means that nothing ran
		}
	}

	if lost != nil {
		a.lose(lost)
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
		l.timer.Reset(min(l.ttl/20, time.Until(giveUp)))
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
	}
	l.mu.Unlock()
	if first {
		a.alarm(LeaseLost, "the handler no longer holds its claim and was told to stop", cause)
	}
}

// reportLoss reports a loss found at completion, unless renewal already has.
func (a *attempt) reportLoss(text string) {
	if a.lease.lost == nil {
		a.alarm(LeaseLost, text, ErrLeaseLost)
	}
}

// lostToStore reports whether the work was stopped through no fault of its own.
func (a *attempt) lostToStore() bool {
	return errors.Is(a.lease.lost, ErrLeaseLost)
}
