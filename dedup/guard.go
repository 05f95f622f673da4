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
	sharedTimer sharedTimer
	unacked     unackedOutputs
	lockQueues  lockQueues

	mu      sync.Mutex
	parkers []*parker
	active  int
	closed  bool
	closing chan struct{} // closed by Close
	idle    chan struct{} // closed once closed is set and active is zero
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
		idle:    make(chan struct{}),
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
	g.mu.Lock()
	if !g.closed {
		g.closed = true
		close(g.closing)
		if g.active == 0 {
			close(g.idle)
		}
	}
	g.mu.Unlock()

	select {
	case <-g.idle:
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

// enter counts one piece of work for Close to wait on, unless the Guard is closed.
func (g *Guard) enter() bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	if !g.closed {
		g.active++
	}
	return !g.closed
}

func (g *Guard) leave() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.active--
	if g.closed && g.active == 0 {
		close(g.idle)
	}
}

// background runs fn as work that Close waits on. The caller has entered.
func (g *Guard) background(fn func()) {
	g.mu.Lock()
	g.active++
	g.mu.Unlock()
	go func() {
		defer g.leave()
		fn()
	}()
}
