package consumer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
)

// What [Consumer.Health] can find, beside dedup.ErrUnavailable for the store.
var (
	// ErrDisconnected means that a queue is not being consumed.
	ErrDisconnected = errors.New("not connected to the broker")
	// ErrLoginRefused comes with ErrDisconnected, or from Run, if the broker
	// refused the user, the password or the virtual host.
	ErrLoginRefused = rabbit.ErrLoginRefused
	// ErrOutage means that a queue's messages are held, as all of them fail.
	ErrOutage = errors.New("outage")
	// ErrCopiesBlocked means that messages cannot be retried or parked.
	ErrCopiesBlocked = errors.New("copies are blocked")
	// ErrStuck means that every slot is held by a handler that does not return.
	ErrStuck = errors.New("every handler is stuck; restart the process")
)

var (
	errNotRunning = errors.New("the consumer is not running")
	errResuming   = errors.New("it is resuming")
)

const (
	// storeCheckTimeout fits within the second that a probe usually gets.
	storeCheckTimeout = 800 * time.Millisecond
	// storeFailureLasts is longer than the gap between a waiting message's tries,
	// also at a store that hangs.
	storeFailureLasts = 6 * time.Second
)

// Health returns nil only while every queue that is not paused is connected and
// able to work. Otherwise the error names each queue and its cause, and wraps
// [ErrDisconnected], dedup.ErrUnavailable, [ErrOutage], [ErrCopiesBlocked] or
// [ErrStuck]. It asks the Guard's store, and so may take up to 800 ms.
func (c *Consumer) Health() error {
	c.mu.Lock()
	subs, err := slices.Clone(c.subs), c.mistake()
	c.mu.Unlock()
	if err != nil {
		return err
	}
	return healthOf(subs, sync.OnceValue(func() error {
		ctx, cancel := context.WithTimeout(context.Background(), storeCheckTimeout)
		defer cancel()
		return c.broker.config.Guard.Check(ctx)
	}))
}

func healthOf(subs []*subscription, checkStore func() error) error {
	var problems []error
	for _, sub := range subs {
		if err := sub.problem(checkStore); err != nil {
			problems = append(problems, sub.failed(err))
		}
	}
	return errors.Join(problems...)
}

func (s *subscription) problem(checkStore func() error) error {
	disconnected := s.health.broker()
	switch {
	case s.pause.paused() && !errors.Is(disconnected, errNotRunning):
		return nil
	case disconnected != nil:
		return fmt.Errorf("%w: %w", ErrDisconnected, disconnected)
	case s.scheduler.jammed():
		return ErrStuck
	}
	return cmp.Or(checkStore(), s.health.store(), s.copier.problem(), s.outage.problem())
}

// health is what a subscription has last heard of the broker and the store.
type health struct {
	brokerErr atomic.Pointer[error]
	storeErr  atomic.Pointer[storeFailure]
}

type storeFailure struct {
	err error
	at  time.Time
}

func (h *health) setBroker(err error) { h.brokerErr.Store(&err) }
func (h *health) broker() error       { return *h.brokerErr.Load() }

// storeFailed is the only news of an inbox's database, which Health cannot ask.
func (h *health) storeFailed(err error) { h.storeErr.Store(&storeFailure{err, time.Now()}) }

func (h *health) storeWorks() {
	if h.storeErr.Load() != nil {
		h.storeErr.Store(nil)
	}
}

func (h *health) store() error {
	if failure := h.storeErr.Load(); failure != nil && time.Since(failure.at) < storeFailureLasts {
		return failure.err
	}
	return nil
}
