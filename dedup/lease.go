package dedup

import (
	"cmp"
	"fmt"
	"sync"
	"time"

	"github.com/watermilldedup/watermill-dedup/internal/usercode"
)

// A lease is renewed each time a tenth of it is used, and given up with a tenth
// left, so that the work can stop before a successor starts. Work so survives an
// outage of the eight tenths between, less one pause between tries, and less the
// store's timeout if its calls hang.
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
	index int // in the attempt's sharedTimer

	mu      sync.Mutex // orders the timer and the end of the work
	expires time.Time
	started time.Time // when the claim was won, which is when the work starts
	stopped time.Time // when the work ended
	timer   *time.Timer
	running bool
	failure error // of the latest renewal
	lost    error
}

func (a *attempt) startRenewing() {
	l := &a.lease
	l.mu.Lock()
	l.running = true
	l.timer = nil
	share := a.untilRenewal(l.started) >= minSharedRenewal
	l.mu.Unlock()
	if share {
		l.index = a.sharedTimer().add(a)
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
	a.sharedTimer().remove(a, l.index)
	l.mu.Lock()
	defer l.mu.Unlock()
	l.running = false
	if l.timer != nil {
		l.timer.Stop()
	}
	ran = time.Since(l.started)
	l.stopped = l.started.Add(ran)
	return ran, l.lost
}

// untilRenewal is the time until the next renewal is due, or MaxRun is used.
func (a *attempt) untilRenewal(now time.Time) time.Duration {
	l := &a.lease
	renewed := l.expires.Add(-l.ttl)
	return min(l.ttl/renewalsPerLease-now.Sub(renewed), a.guard.config.MaxRun-now.Sub(l.started))
}

// renew tries once to extend the claim. Tries may overlap, so that one which
// hangs does not cost the lease.
func (a *attempt) renew() {
	sent := time.Now()
	if lost := a.beginRenewal(sent); lost != nil {
		a.lose(lost)
		return
	}
	l := &a.lease
	reply := a.guard.batcher.do(a.op(Renew, l.ttl, nil))
	if !reply.Applied && reply.Err == nil {
		a.lose(ErrLeaseLost)
		return
	}

	l.mu.Lock()
	defer l.mu.Unlock()
	l.failure = reply.Err
	if reply.Applied && l.running && sent.Add(l.ttl).After(l.expires) {
		l.expires = sent.Add(l.ttl)
	}
	a.renewAfter(max(a.untilRenewal(time.Now()), l.ttl/triesPerLease))
}

// beginRenewal returns why the lease is lost, or else sets the timer in case
// this try gets no answer.
func (a *attempt) beginRenewal(now time.Time) (lost error) {
	l := &a.lease
	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case now.Sub(l.started) >= a.guard.config.MaxRun:
		return ErrRanTooLong
	case !now.Before(l.giveUp()):
		// The cause is quoted, not wrapped, as ErrUnavailable promises that nothing ran.
		return fmt.Errorf("%w: %s", ErrLeaseLost, cmp.Or(l.failure, errNoAnswerYet).Error())
	}
	a.renewAfter(l.ttl / renewalsPerLease)
	return nil
}

func (l *lease) giveUp() time.Time { return l.expires.Add(-l.ttl / renewalsPerLease) }

// renewAfter sets the timer for d, or for when renewal must end if that is
// sooner. The lease's mutex is held.
func (a *attempt) renewAfter(d time.Duration) {
	l := &a.lease
	if l.running && l.lost == nil && l.timer != nil {
		l.timer.Reset(min(d, time.Until(l.giveUp()), a.guard.config.MaxRun-time.Since(l.started)))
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

// restart gives what follows the work a MaxRun of its own.
func (l *lease) restart() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.started = time.Now()
}
