package dedup

import (
	"cmp"
	"context"
	"errors"
	"time"
)

// MaxHold is the longest that a message is held for [Defer] or [RetryAfter] when
// its subscriber has no [Hook], and so cannot have the broker hold it.
const MaxHold = 5 * time.Minute

// A broker redelivers at once, and a quorum queue drops a message at its 21st
// return. So a refused message is held too, and twenty holds must outlast a dead
// owner's lease, or a long outage.
const (
	minHold       = time.Second
	maxOutageHold = 20 * time.Second
	holdsPerLease = 8
)

// hold keeps a message whose subscriber has no Hook for as long as err calls for.
func (p *Pass) hold(err error) {
	if err == nil {
		if !p.Skipped && p.layer.troubleSince.Load() != nil {
			p.layer.troubleSince.Store(nil)
		}
		return
	}
	from, length := p.holdFor(err)
	closing := p.layer.config.Closing
	if errors.Is(err, ErrClosed) {
		closing = nil
	}
	// A router that is closing has cancelled its contexts, but still redelivers.
	select {
	case <-time.After(min(length, minHold) - time.Since(from)):
	case <-closing:
	}

	// Past that, shutdown ends the hold, but an outer Timeout does not: it would
	// on every redelivery.
	var cancelled <-chan struct{}
	ctx := p.wait.ctx
	if _, timed := ctx.Deadline(); !timed || errors.Is(ctx.Err(), context.Canceled) {
		cancelled = ctx.Done()
	}
	select {
	case <-time.After(length - time.Since(from)):
	case <-cancelled:
	case <-closing:
	}
}

// holdFor returns how long to hold the message, and from when. A delay that the
// handler chose starts now; ours only space deliveries, so they start at arrival.
func (p *Pass) holdFor(err error) (from time.Time, length time.Duration) {
	arrived, verdict := p.wait.began, VerdictOf(err)
	switch {
	case verdict.Kind == VerdictPermanent:
		return arrived, minHold
	case !isOurDeferral(err):
		return time.Now(), min(verdict.Delay, MaxHold)
	case errors.Is(err, ErrBusy):
		return arrived, max(minHold, cmp.Or(p.Call.Lease, p.layer.config.Lease)/holdsPerLease)
	}
	since := &arrived
	if earlier := p.layer.troubleSince.Load(); earlier != nil {
		since = earlier
	} else {
		p.layer.troubleSince.Store(since)
	}
	return arrived, max(minHold, min(time.Since(*since), maxOutageHold))
}
