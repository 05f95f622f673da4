package dedup

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"
)

// closeTimeout bounds Close's wait for work in progress.
const closeTimeout = 2 * storeTimeout

// Guard runs each unit of work once. It is safe for concurrent use; share one
// in a process, so that its store calls are gathered into batches.
type Guard struct {
	config      Config
	layer       *Layer
	batcher     *batcher
	cache       *cache
	completions completions
	unacked     unackedOutputs
	lockQueues  lockQueues

	closing   chan struct{} // closed by Close
	closeOnce sync.Once

	mu      sync.Mutex
	parkers []*parker

	// Every attempt writes to these, so they are padded away from what it only reads.
	sharedTimers [16]sharedTimer
	active       activity
}

// New returns a Guard that keeps its records in store.
func New(store Store, config Config) (*Guard, error) {
	if store == nil {
		return nil, errors.New("dedup: the store is nil")
	}
	if checked, ok := store.(Validator); ok {
		if err := checked.Validate(); err != nil {
			return nil, err
		}
	}
	config = config.withDefaults()
	if err := config.validate(); err != nil {
		return nil, err
	}
	g := &Guard{
		config:  config,
		cache:   newCache(config.CacheSize),
		closing: make(chan struct{}),
		active:  activity{idle: make(chan struct{})},
	}
	g.layer = NewLayer(LayerConfig{
		Namespace: config.Namespace, Lease: config.Lease, Retention: config.Retention, Wait: config.Wait,
		Observer: config.Observer, Logger: config.Logger, Closing: g.closing,
	})
	g.batcher = newBatcher(store, g.layer)
	g.completions.guard = g
	return g, nil
}

// Close refuses new work with [ErrClosed], ends waits, and gives running work
// ten seconds to finish. Work that takes longer still records its outcome.
// Close leaves the store open.
func (g *Guard) Close() error {
	g.closeOnce.Do(func() {
		g.active.close()
		close(g.closing)
	})
	select {
	case <-g.active.idle:
		return nil
	case <-time.After(closeTimeout):
		return fmt.Errorf("dedup: work is still running %v after Close", closeTimeout)
	}
}

// Observe passes event, under the Guard's namespace, to its [Observer]. It is
// for packages that build on a Guard.
func (g *Guard) Observe(ctx context.Context, event Event) {
	g.layer.Observe(ctx, event)
}

// Namespace returns the Guard's namespace.
func (g *Guard) Namespace() string { return g.config.Namespace }

// background runs fn as work that Close waits on. The caller has entered.
func (g *Guard) background(fn func()) {
	g.active.add()
	go func() {
		defer g.active.leave()
		fn()
	}()
}
