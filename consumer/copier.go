package consumer

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"log/slog"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"golang.org/x/sync/singleflight"

	"github.com/watermilldedup/watermill-dedup/internal/clock"
	"github.com/watermilldedup/watermill-dedup/internal/policy"
	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
)

const (
	// copyPatience is how long a copy may go unconfirmed before copies count as blocked.
	copyPatience = 1500 * time.Millisecond
	// shortReason is what is kept of a reason for which the frame has little room.
	shortReason = 80
	// countRoom is for the delivery count that a quorum queue adds. Without it, a
	// copy could not be read again.
	countRoom = 32
)

var errSlowCopy = errors.New("the broker has not confirmed a copy; it may be short of memory or disk")

// copier publishes the copies of one queue's messages.
type copier struct {
	*topology
	sender *rabbit.Sender
	dialer *rabbit.Dialer
	log    *slog.Logger

	declaring singleflight.Group
	slow      atomic.Int32 // sends that are past copyPatience
	refused   atomic.Int32 // copies that have failed, and are being tried again
	lastErr   atomic.Pointer[error]
}

// blocked returns an error while the broker is leaving copies unanswered.
func (c *copier) blocked() error {
	if c.slow.Load() > 0 {
		return errSlowCopy
	}
	return nil
}

// problem returns why messages are being held for want of a copy, if any are.
func (c *copier) problem() error {
	err := c.blocked()
	if c.refused.Load() > 0 {
		err = *c.lastErr.Load()
	}
	if err != nil {
		return fmt.Errorf("%w: %w", ErrCopiesBlocked, err)
	}
	return nil
}

// order is a copy that is to be made.
type order struct {
	delivery amqp.Delivery
	key      string // what it is ordered by
	decision policy.Decision
	now      time.Time // when that was decided
	// mayPark allows parking a message that has no room for its history. Otherwise
	// that gives rabbit.ErrInvalid.
	mayPark bool
}

// copy returns once the broker has confirmed a copy, with the decision that it
// stands for. It waits for a confirm until ctx ends, and tries again until
// retrying does.
func (c *copier) copy(ctx, retrying context.Context, o order) (policy.Decision, error) {
	err := rabbit.ErrInvalid
	for made, out := range c.candidates(o) {
		err = out.Validate()
		if err == nil {
			err = c.deliver(ctx, retrying, out)
		}
		if !errors.Is(err, rabbit.ErrInvalid) {
			return made, err
		}
	}
	return o.decision, err
}

// candidates yields the forms that a copy can take, each smaller than the last.
// Its headers must fit one frame, also once the broker has added its own.
func (c *copier) candidates(o order) iter.Seq2[policy.Decision, *rabbit.Outgoing] {
	d, decision, now := &o.delivery, o.decision, o.now
	return func(yield func(policy.Decision, *rabbit.Outgoing) bool) {
		withHistory := func(decision policy.Decision, reason int) bool {
			h, queue := decision.History, c.destination(decision, o.key, now)
			h.Reason = h.Reason[:min(len(h.Reason), reason)]
			out := rabbit.Copy(d, h, queue)
			out.Spare = countRoom
			if c.waitOf(queue) > 0 {
				out.Spare = rabbit.DeathRoom(queue)
			}
			return yield(decision, out)
		}
		if !withHistory(decision, len(decision.History.Reason)) || !withHistory(decision, shortReason) || !o.mayPark {
			return
		}
		if decision.Action != policy.Park {
			reason := errors.New("its headers leave no room to retry it")
			if decision.Err != nil {
				reason = fmt.Errorf("%w: %w", reason, decision.Err)
			}
			decision = policy.Parked(decision.History, reason, now)
			if !withHistory(decision, shortReason) {
				return
			}
		}
		// A message that the broker has grown past the frame cannot be published as it
		// is. Holding it would end at the delivery limit, so it is parked with less.
		out := rabbit.BareCopy(d, c.Dead())
		out.Spare = countRoom
		for yield(decision, out) && len(out.Headers) > 0 {
			name := leastNeeded(out.Headers)
			c.log.Error("consumer: a message is parked without a header that does not fit the frame", "header", name)
			delete(out.Headers, name)
		}
	}
}

// leastNeeded returns the name of a header about dead-lettering, or else of the largest.
func leastNeeded(headers amqp.Table) string {
	names := slices.Sorted(maps.Keys(headers))
	for _, name := range names {
		if rabbit.IsDeathHeader(name) {
			return name
		}
	}
	return slices.MaxFunc(names, func(a, b string) int { return len(rabbit.Text(headers[a])) - len(rabbit.Text(headers[b])) })
}

func (c *copier) destination(decision policy.Decision, key string, now time.Time) string {
	switch decision.Action {
	case policy.Park:
		return c.Dead()
	case policy.Suspect:
		return c.Suspect()
	case policy.Route:
		return c.Partition(policy.PartitionOf(key, c.partitions))
	}
	if hop := policy.NextHop(c.waits, decision.History, now); hop > 0 {
		return c.Delay(hop)
	}
	return c.Due()
}

// deliver sends out until it is confirmed or found invalid, or a context ends.
func (c *copier) deliver(ctx, retrying context.Context, out *rabbit.Outgoing) error {
	err := c.send(ctx, out)
	if errors.Is(err, rabbit.ErrUnroutable) { // The queue was deleted, or is made only when needed.
		err = c.declareAndSend(ctx, out)
	}
	if err == nil || errors.Is(err, rabbit.ErrInvalid) || ctx.Err() != nil {
		return err
	}
	c.lastErr.Store(new(err))
	c.refused.Add(1)
	defer c.refused.Add(-1)
	for pauses := rabbit.NewBackOff(); err != nil && !errors.Is(err, rabbit.ErrInvalid); {
		c.lastErr.Store(new(fmt.Errorf("%q does not take a copy: %w", out.Key, err)))
		c.log.Error("consumer: cannot copy a message; holding it", "to", out.Key, "error", err)
		switch {
		case !clock.Sleep(retrying, pauses.NextBackOff()):
			return err
		case errors.Is(err, rabbit.ErrUnroutable):
			err = c.declareAndSend(ctx, out)
		default:
			err = c.send(ctx, out)
		}
	}
	return err
}

func (c *copier) declareAndSend(ctx context.Context, out *rabbit.Outgoing) error {
	_, declareErr, _ := c.declaring.Do(out.Key, func() (any, error) {
		ctx, cancel := context.WithTimeout(ctx, setUpTimeout)
		defer cancel()
		conn, err := c.dialer.Dial(ctx)
		if err != nil {
			return nil, err
		}
		defer conn.Shut()
		return nil, c.ensureHelper(ctx, conn, out.Key)
	})
	if err := c.send(ctx, out); err != nil {
		return errors.Join(err, declareErr)
	}
	return nil
}

// send stops waiting when ctx ends. The send itself goes on, until it is
// answered, times out or the Sender is closed.
func (c *copier) send(ctx context.Context, out *rabbit.Outgoing) error {
	result := make(chan error, 1)
	go func() {
		slow := time.AfterFunc(copyPatience, func() { c.slow.Add(1) })
		_, err := c.sender.Send(out)
		if !slow.Stop() {
			c.slow.Add(-1)
		}
		result <- err
	}()
	select {
	case err := <-result:
		return err
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
