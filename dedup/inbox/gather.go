package inbox

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// gatherer runs units in batches: those that arrive while maxRunning batches run
// go together. Its queue is bounded by its callers, each of whom waits for one entry.
type gatherer struct {
	maxRunning, maxBatch int
	timeout              time.Duration
	// run sends a result to each entry. ctx ends after timeout, or once every
	// caller in the batch has given up.
	run func(ctx context.Context, batch []*entry)

	mu      sync.Mutex
	queue   []*entry
	running int
}

type entry struct {
	*unit
	result chan error
	giveUp func() // set once it is in a batch
}

func (g *gatherer) submit(ctx context.Context, u *unit) error {
	e := &entry{unit: u, result: make(chan error, 1)}
	g.mu.Lock()
	g.queue = append(g.queue, e)
	if g.running < g.maxRunning {
		g.running++
		go g.drain()
	}
	g.mu.Unlock()

	select {
	case err := <-e.result:
		return err
	case <-ctx.Done():
	}
	g.mu.Lock()
	i := slices.Index(g.queue, e)
	if i >= 0 {
		g.queue = slices.Delete(g.queue, i, i+1)
	}
	g.mu.Unlock()
	if i >= 0 {
		return context.Cause(ctx)
	}
	e.giveUp()
	return <-e.result // its batch is under way, and is others' too
}

func (g *gatherer) drain() {
	for {
		g.mu.Lock()
		n := min(len(g.queue), g.maxBatch)
		batch := slices.Clone(g.queue[:n])
		g.queue = slices.Delete(g.queue, 0, n)
		if n == 0 {
			g.running--
			g.mu.Unlock()
			return
		}
		ctx, cancel := context.WithTimeout(context.Background(), g.timeout)
		var gone atomic.Int64
		giveUp := func() {
			if gone.Add(1) == int64(n) {
				cancel()
			}
		}
		for _, e := range batch {
			e.giveUp = giveUp
		}
		g.mu.Unlock()
		g.run(ctx, batch)
		cancel()
	}
}
