package dedup

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/cenkalti/backoff/v5"
)

// waiter spaces an attempt's claims and decides when it gives up.
type waiter struct {
	ctx        context.Context
	closing    <-chan struct{}
	stop       <-chan struct{} // the subscriber is shutting down
	began      time.Time
	forOwner   time.Duration // the limit while another owner holds the key
	forStore   time.Duration // the limit while the store fails
	forMessage bool
	backOff    *backoff.ExponentialBackOff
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
	limit := w.forStore
	if errors.Is(obstacle, ErrBusy) {
		limit = w.forOwner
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
	select {
	case <-time.After(min(w.backOff.NextBackOff(), left)):
		return nil
	case <-w.ctx.Done():
		return fmt.Errorf("%w: %w", obstacle, context.Cause(w.ctx))
	case <-w.closing:
		return fmt.Errorf("%w: %w", obstacle, ErrClosed)
	case <-w.stop:
		return obstacle
	}
}
