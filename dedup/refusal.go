package dedup

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/watermilldedup/watermill-dedup/internal/handoff"
)

// A refused message is held for a while first. A broker redelivers at once, and
// a quorum queue drops a message at its 21st return; twenty holds must outlast
// a dead owner's lease, or a long outage.
const (
	maxOutageHold = 20 * time.Second
	holdsPerLease = 8
)

// refuse returns err for a message that was not run.
func (m *guarded) refuse(msg *message.Message, arrived time.Time, err error) error {
	if handoff.From(msg.Context()) == nil { // that subscriber has the broker hold it
		m.hold(msg.Context(), arrived, err)
	}
	return handoff.HandBack(msg, err, !IsPermanent(err))
}

func (m *guarded) hold(ctx context.Context, arrived time.Time, err error) {
	g, closing := m.guard, m.guard.closing
	var hold time.Duration
	switch {
	case errors.Is(err, ErrBusy):
		hold = cmp.Or(m.config.Lease, g.config.Lease) / holdsPerLease
	case errors.Is(err, ErrUnavailable):
		hold = min(g.batcher.outage(), maxOutageHold)
	case errors.Is(err, ErrClosed):
		hold, closing = min(time.Since(g.closedAt), maxOutageHold), nil
	}
	select {
	case <-time.After(handoff.MinHold - time.Since(arrived)):
	case <-closing:
	}

	// Past that, shutdown ends the hold, but an outer Timeout does not: it would
	// on every redelivery.
	var cancelled <-chan struct{}
	if _, timed := ctx.Deadline(); !timed || errors.Is(ctx.Err(), context.Canceled) {
		cancelled = ctx.Done()
	}
	select {
	case <-time.After(hold - time.Since(arrived)):
	case <-cancelled:
	case <-closing:
	}
}
