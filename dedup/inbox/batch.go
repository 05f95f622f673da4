package inbox

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"runtime/debug"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/ThreeDotsLabs/watermill/message"
)

// batchLines is how many of a handler's batches run at once, so that one can be
// prepared while another commits.
const batchLines = 2

// BatchHandler is [Inbox.Handler] for many messages to a transaction. It gathers
// the deliveries that arrive while earlier batches run, so it needs a concurrent
// subscriber such as the consumer's, and hands fn those that are fresh.
//
// If fn fails or panics, the batch is rolled back and tried again in halves,
// until the error belongs to one message. The others are committed.
// Each message's own context has its dedup.StableKey; ctx has none.
func (in *Inbox) BatchHandler(fn func(ctx context.Context, messages []*message.Message, tx *sql.Tx) error) message.NoPublishHandlerFunc {
	return in.handler((&gatherer{inbox: in, fn: fn}).submit)
}

// gatherer runs units in batches. Its queue is bounded by its callers, each of
// whom waits for one entry.
type gatherer struct {
	inbox *Inbox
	fn    func(context.Context, []*message.Message, *sql.Tx) error

	mu    sync.Mutex
	queue []*entry
	lines int
}

type entry struct {
	unit   *unit
	result chan error
	giveUp func() // set once it is in a batch
}

func (g *gatherer) submit(ctx context.Context, u *unit) error {
	e := &entry{unit: u, result: make(chan error, 1)}
	g.mu.Lock()
	g.queue = append(g.queue, e)
	if g.lines < cmp.Or(g.inbox.table.Writers, batchLines) {
		g.lines++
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
	return <-e.result // its transaction is under way, and is others' too
}

func (g *gatherer) drain() {
	for {
		g.mu.Lock()
		n := min(len(g.queue), g.inbox.config.MaxBatch)
		batch := slices.Clone(g.queue[:n])
		if g.queue = slices.Delete(g.queue, 0, n); n == 0 {
			g.lines--
			g.mu.Unlock()
			return
		}
		// One deadline covers the batch and its halves. It ends sooner if every caller gives up.
		ctx, cancel := context.WithTimeout(context.Background(), g.inbox.config.Timeout)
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

func (g *gatherer) run(ctx context.Context, batch []*entry) {
	units := make([]*unit, len(batch))
	for i, e := range batch {
		units[i] = e.unit
	}
	err := g.inbox.transact(ctx, units, g.call)
	if err != nil && len(batch) > 1 && !unstarted(err) && ctx.Err() == nil {
		g.run(ctx, batch[:len(batch)/2])
		g.run(ctx, batch[len(batch)/2:])
		return
	}
	for _, e := range batch {
		e.result <- err
	}
}

// call runs the user's function on a goroutine of its own, so that neither a
// panic nor runtime.Goexit can strand the rest of the batch.
func (g *gatherer) call(ctx context.Context, tx *sql.Tx, fresh []*unit) error {
	messages := make([]*message.Message, len(fresh))
	for i, u := range fresh {
		messages[i] = u.message
	}
	result := make(chan error)
	go func() {
		err := errors.New("inbox: the batch handler ended its goroutine")
		defer func() {
			if value := recover(); value != nil {
				err = fmt.Errorf("inbox: the batch handler panicked: %v\n%s", value, debug.Stack())
			}
			result <- err
		}()
		err = g.fn(ctx, messages, tx)
	}()
	return orNacked(<-result, fresh...)
}
