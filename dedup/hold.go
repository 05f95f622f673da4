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
	if IsPermanent(err) {
		if parksFurtherOut(p.Message) && !p.Nacked() {
			return
		}
		p.advise(advicePark, err)
	}
	if errors.Is(err, ErrUnavailable) && fromSQL(p.wait.ctx) {
		p.advise(advicePool, err)
	}
	from, length := p.holdFor(err)
	if fromNATS(p.wait.ctx) {
		length = min(length, natsMaxHold-from.Sub(p.wait.began))
		defer func() {
			if errors.Is(p.wait.ctx.Err(), context.Canceled) {
				p.advise(adviceManualAck, err)
			}
		}()
	}
	closing := p.layer.config.Closing
	if errors.Is(err, ErrClosed) {
		closing = nil
	}
	// A router that is closing has cancelled its contexts, but still redelivers.
	select {
	case <-time.After(min(length, minHold) - time.Since(from)):
	case <-closing:
	}

	// Past that, shutdown ends the hold.
	ctx, end := p.wait.ctx, time.NewTimer(length-time.Since(from))
	defer end.Stop()
	select {
	case <-end.C:
		return
	case <-closing:
		return
	case <-ctx.Done():
	}

	// An outer Timeout must not, as it would on every redelivery. But it hides a
	// shutdown from now on, so the rest stays within a router's CloseTimeout.
	if errors.Is(ctx.Err(), context.DeadlineExceeded) && !fromSQL(ctx) {
		select {
		case <-end.C:
		case <-closing:
		case <-time.After(maxOutageHold):
		}
	}
}

// holdFor returns how long to hold the message, and from when. A delay that the
// handler chose starts now; ours only space deliveries, so they start at arrival.
func (p *Pass) holdFor(err error) (from time.Time, length time.Duration) {
	arrived, verdict := p.wait.began, VerdictOf(err)
	switch {
	case verdict.Kind == VerdictPermanent:
		return arrived, minHold
	case !verdict.Refusal:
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
