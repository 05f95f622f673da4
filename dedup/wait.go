package dedup

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/cenkalti/backoff/v5"
)

// waiter spaces the tries at a key and decides when they end.
type waiter struct {
	ctx      context.Context
	closing  <-chan struct{}
	began    time.Time
	forOwner time.Duration // the limit while another owner holds the key
	forStore time.Duration // the limit while the store fails
	backOff  *backoff.ExponentialBackOff

	forMessage bool
	hook       Hook                    // of the message's subscriber, if it has one
	stop       <-chan struct{}         // closed when that subscriber stops
	next       func() *message.Message // see Terms.Next
}

// newBackOff starts low, as most handlers are quick, and levels off at a rate
// that a recovering store can bear.
func newBackOff() *backoff.ExponentialBackOff {
	return &backoff.ExponentialBackOff{
		InitialInterval:     2 * time.Millisecond,
		RandomizationFactor: 0.3,
		Multiplier:          2,
		MaxInterval:         300 * time.Millisecond,
	}
}

// cancelled returns a channel that interrupts a claim in flight, or nil.
//
// For a message, only a deadline does: shutdown can wait for one store call. Nor
// does one that has passed. Watermill's Timeout leaves it on a message that
// Retry then hands in again, and that retry must run.
func (w *waiter) cancelled() <-chan struct{} {
	if _, timed := w.ctx.Deadline(); w.forMessage && (!timed || w.ctx.Err() != nil) {
		return nil
	}
	return w.ctx.Done()
}

// pause sleeps until the next try, or returns obstacle if there will be none.
func (w *waiter) pause(obstacle error) error {
	limit := w.forOwner
	if !errors.Is(obstacle, ErrBusy) {
		limit = w.forStore
		if w.hook != nil {
			w.hook.StoreFailed(obstacle)
		}
	}
	if w.forMessage && fromNATS(w.ctx) {
		limit = min(limit, natsMaxWait)
	}
	left := limit - time.Since(w.began)
	if w.ctx.Err() != nil {
		return fmt.Errorf("%w: %w", obstacle, context.Cause(w.ctx))
	}
	if left <= 0 {
		return obstacle
	}
	if w.backOff == nil {
		w.backOff = newBackOff()
	}
	_, err := w.block(nil, min(w.backOff.NextBackOff(), left), obstacle)
	return err
}

// send waits for room in c as it would for another owner.
func (w *waiter) send(c chan<- struct{}, obstacle error) error {
	select {
	case c <- struct{}{}:
		return nil
	default:
	}
	sent, err := w.block(c, w.forOwner-time.Since(w.began), obstacle)
	if !sent && err == nil {
		return obstacle
	}
	return err
}

// block waits for d, or until it has sent on c. If the wait is cut short in
// another way, it returns obstacle.
func (w *waiter) block(c chan<- struct{}, d time.Duration, obstacle error) (sent bool, err error) {
	select {
	case c <- struct{}{}:
		return true, nil
	case <-time.After(d):
		return false, nil
	case <-w.ctx.Done():
		return false, fmt.Errorf("%w: %w", obstacle, context.Cause(w.ctx))
	case <-w.closing:
		return false, fmt.Errorf("%w: %w", obstacle, ErrClosed)
	case <-w.stop:
		return false, obstacle
	}
}
