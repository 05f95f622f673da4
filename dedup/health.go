package dedup

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"
)

// health calls the store, and reports on how it is doing.
type health struct {
	store     Store
	config    Config
	downSince atomic.Pointer[time.Time] // nil while the store answers
}

func (h *health) apply(ctx context.Context, ops []Op) ([]Reply, error) {
	var start time.Time
	if h.config.Observer != nil {
		start = time.Now()
	}
	replies, err := h.store.Apply(ctx, ops)
	if err == nil && len(replies) != len(ops) {
		err = fmt.Errorf("it gave %d replies to %d operations", len(replies), len(ops))
	}
	if h.config.Observer != nil {
		h.config.Observer(ctx, Event{
			ID: ID{Namespace: h.config.Namespace}, Outcome: StoreCall,
			Duration: time.Since(start), Count: len(ops), Err: firstFailure(replies, err),
		})
	}
	return replies, err
}

// note logs the start and the end of an outage, not each failure in it.
func (h *health) note(replies []Reply, err error) {
	since := h.downSince.Load()
	err = firstFailure(replies, err)
	switch {
	case err != nil && since == nil:
		if h.downSince.CompareAndSwap(nil, new(time.Now())) {
			h.config.Logger.Warn("dedup: the store is failing; work is held", "namespace", h.config.Namespace, "error", err)
		}
	case err == nil && since != nil && time.Since(*since) > time.Second:
		if h.downSince.CompareAndSwap(since, nil) {
			h.config.Logger.Info("dedup: the store works again", "namespace", h.config.Namespace)
		}
	}
}

// outage is how long the store has been failing.
func (h *health) outage() time.Duration {
	if since := h.downSince.Load(); since != nil {
		return time.Since(*since)
	}
	return 0
}

func firstFailure(replies []Reply, err error) error {
	for i := 0; err == nil && i < len(replies); i++ {
		if replies[i].Err != nil && !errors.Is(replies[i].Err, ErrCorrupt) {
			err = replies[i].Err
		}
	}
	return err
}
