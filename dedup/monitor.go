package dedup

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/watermilldedup/watermill-dedup/internal/usercode"
)

// monitor calls the store, and reports on how it is doing.
type monitor struct {
	store       Store
	layer       *Layer
	lastFailure atomic.Pointer[time.Time] // nil while the store answers
}

func (m *monitor) apply(ctx context.Context, ops []Op) ([]Reply, error) {
	if !m.layer.observed() {
		return m.call(ctx, ops)
	}
	start := time.Now()
	replies, err := m.call(ctx, ops)
	m.layer.Observe(ctx, Event{Outcome: StoreCall, Duration: time.Since(start), Count: len(ops), Err: firstFailure(replies, err)})
	return replies, err
}

// call turns a panic of the store's, or a wrong number of replies, into an error.
func (m *monitor) call(ctx context.Context, ops []Op) ([]Reply, error) {
	var replies []Reply
	err := usercode.Call(func() (err error) {
		replies, err = m.store.Apply(ctx, ops)
		for i := range replies {
			replies[i].Err = usercode.Error(replies[i].Err)
		}
		return err
	})
	if err == nil && len(replies) != len(ops) {
		err = fmt.Errorf("it gave %d replies to %d operations", len(replies), len(ops))
	}
	return replies, err
}

// logOutage logs the start and the end of an outage, not each failure in it. A store
// may refuse some calls and take others, so the end is a second without a failure.
func (m *monitor) logOutage(replies []Reply, err error) {
	config := &m.layer.config
	if err := firstFailure(replies, err); err != nil {
		if m.lastFailure.Swap(new(time.Now())) == nil {
			config.Logger.Warn("dedup: the store is failing; work is held", "namespace", config.Namespace, "error", err)
		}
		return
	}
	last := m.lastFailure.Load()
	if last != nil && time.Since(*last) > time.Second && m.lastFailure.CompareAndSwap(last, nil) {
		config.Logger.Info("dedup: the store works again", "namespace", config.Namespace)
	}
}

func firstFailure(replies []Reply, err error) error {
	for i := 0; err == nil && i < len(replies); i++ {
		if replies[i].Err != nil && !errors.Is(replies[i].Err, ErrCorrupt) {
			err = replies[i].Err
		}
	}
	return err
}
