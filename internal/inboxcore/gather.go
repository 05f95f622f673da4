package inboxcore

import (
	"context"
	"errors"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/watermilldedup/watermill-dedup/dedup"
)

const (
	// concurrentBatches is how many of a handler's batches run at once, so that one
	// can be prepared while another commits.
	concurrentBatches = 2
	// Up to crowdedBatches run at once if each finds crowd units waiting. Smaller
	// batches would cost the database more than their callers gain by not waiting.
	// A small pool allows fewer, as their functions may need more of its connections.
	crowdedBatches, crowd = 4, 64
	// A batch that has run for slowAfter no longer counts among those, so that a
	// message or a connection that hangs holds up no later batch.
	slowAfter = time.Second
	// maxWorkers bounds the batches that run at once, slow ones included.
	maxWorkers = 16
	// maxHangs is how many messages in a row may time out alone before the fault
	// is taken to be none of theirs.
	maxHangs = 2
)

var errUntried = dedup.Defer(errors.New("inbox: the message's batch timed out, and it has not been tried alone"), time.Second)

// gatherer runs units in batches: those that arrive while earlier batches run go
// together. A batch that fails is tried again in smaller ones, until the failure
// is one unit's. Its queue is bounded by its callers, who each wait for one entry.
type gatherer struct {
	maxBatch, maxWorkers int
	timeout              time.Duration
	fairShare            func(most int) int // It is [sqldb.Handle.FairShare].
	run                  func(ctx context.Context, units []*unit) error

	mu      sync.Mutex
	queue   []*entry
	workers int
	slow    int // This many of the workers have a slow batch.
	hangs   int // This many lone units have timed out since a batch last succeeded or was split.
}

type entry struct {
	*unit
	ctx    context.Context
	result chan error

	// The gatherer's lock guards the rest.
	maxBatch int
	suspect  bool   // It was in a batch that timed out.
	giveUp   func() // It is nil while the entry is queued.
}

func (g *gatherer) submit(ctx context.Context, u *unit) error {
	e := &entry{unit: u, ctx: ctx, result: make(chan error, 1), maxBatch: g.maxBatch}
	g.mu.Lock()
	g.queue = append(g.queue, e)
	g.hire()
	g.mu.Unlock()

	select {
	case err := <-e.result:
		return err
	case <-ctx.Done():
	}
	g.mu.Lock()
	if i := slices.Index(g.queue, e); i >= 0 {
		g.queue = slices.Delete(g.queue, i, i+1)
		e.abandon()
	} else if e.giveUp != nil {
		e.giveUp()
	}
	g.mu.Unlock()
	return <-e.result // If its batch is under way, that is others' too.
}

// abandon answers an entry that will not run again. One that only shared a
// timeout with others spends no attempt on it.
func (e *entry) abandon() {
	if e.suspect {
		e.result <- errUntried
	} else {
		e.result <- context.Cause(e.ctx)
	}
}

// wanted returns how many workers the queue is worth, slow ones aside. g.mu is held.
func (g *gatherer) wanted() int {
	switch {
	case len(g.queue) >= crowd:
		return max(g.fairShare(crowdedBatches), concurrentBatches)
	case len(g.queue) > 0:
		return concurrentBatches
	}
	return 0
}

// hire starts a worker if there is work and room for one. g.mu is held.
func (g *gatherer) hire() {
	if g.workers-g.slow < g.wanted() && g.workers < g.maxWorkers {
		g.workers++
		go g.work()
	}
}

// work yields before each batch, so that callers who are ready to run can join
// it. With 256 callers that is worth about a sixth of the speed.
func (g *gatherer) work() {
	for more := true; more; {
		runtime.Gosched()
		more = g.runNext()
	}
}

// runNext runs one batch, or retires the worker and returns false.
func (g *gatherer) runNext() bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	if len(g.queue) == 0 || g.workers-g.slow > g.wanted() {
		g.workers--
		return false
	}
	batch := g.take()
	g.hire()
	timedOut, err := g.runBatch(batch)
	g.settle(batch, timedOut, err)
	return true
}

// take removes the next batch from the queue. g.mu is held.
func (g *gatherer) take() []*entry {
	size, limit := 0, g.maxBatch
	for _, e := range g.queue {
		limit = min(limit, e.maxBatch)
		if size >= limit {
			break
		}
		size++
	}
	batch := slices.Clone(g.queue[:size])
	g.queue = slices.Delete(g.queue, 0, size)
	return batch
}

// runBatch runs batch until its time is up or all its callers have given up. g.mu
// is held, but not while the batch runs.
func (g *gatherer) runBatch(batch []*entry) (timedOut bool, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), g.timeFor(batch))
	defer cancel()
	waiting := len(batch)
	giveUp := func() {
		waiting--
		if waiting == 0 {
			cancel()
		}
	}
	units := make([]*unit, len(batch))
	for i, e := range batch {
		units[i], e.giveUp = e.unit, giveUp
	}
	slowness := time.AfterFunc(slowAfter, func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		g.slow++
		g.hire()
	})

	g.mu.Unlock()
	err = g.run(ctx, units)
	g.mu.Lock()

	if !slowness.Stop() {
		g.slow--
	}
	// A driver may see the deadline pass just before the context does.
	deadline, _ := ctx.Deadline()
	return !time.Now().Before(deadline), err
}

// timeFor returns how long batch may run. If its callers all have deadlines, a
// shared batch leaves them half of their time, in which to be tried alone.
func (g *gatherer) timeFor(batch []*entry) time.Duration {
	var longest time.Duration
	for _, e := range batch {
		deadline, ok := e.ctx.Deadline()
		if !ok || len(batch) == 1 {
			return g.timeout
		}
		longest = max(longest, time.Until(deadline))
	}
	return min(g.timeout, longest/2)
}

// settle answers batch's callers, or queues them again. g.mu is held.
func (g *gatherer) settle(batch []*entry, timedOut bool, err error) {
	if err != nil && !unstarted(err) && len(batch) > 1 {
		g.split(batch, timedOut)
		return
	}
	for _, e := range batch {
		e.giveUp = nil
		e.result <- err
	}
	if err == nil {
		g.hangs = 0
	} else if timedOut {
		g.hangs++
		if g.hangs >= maxHangs {
			g.dismissSuspects()
		}
	}
}

// split queues a failed batch ahead of the rest, in halves. After a timeout each
// unit goes alone, as every halving would cost another timeout. g.mu is held.
func (g *gatherer) split(batch []*entry, timedOut bool) {
	var again []*entry
	for _, e := range batch {
		e.giveUp = nil
		e.maxBatch = (len(batch) + 1) / 2
		if timedOut {
			e.maxBatch, e.suspect = 1, true
		}
		if e.ctx.Err() != nil {
			e.abandon()
		} else {
			again = append(again, e)
		}
	}
	g.queue = slices.Insert(g.queue, 0, again...)
	g.hangs = 0
}

// dismissSuspects spares the queued suspects a timeout each. g.mu is held.
func (g *gatherer) dismissSuspects() {
	for _, e := range g.queue {
		if e.suspect {
			e.abandon()
		}
	}
	g.queue = slices.DeleteFunc(g.queue, func(e *entry) bool { return e.suspect })
}
