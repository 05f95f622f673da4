package dedup

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"time"
)

const (
	storeTimeout = 5 * time.Second // for a batch, from its first operation to its replies
	maxSenders   = 32              // store calls outstanding, counting those that timed out and hang
	maxBatchOps  = 512
	maxBatchData = 2 << 20
	// soloAfter is how many operations in a row must have met no other before
	// their callers stop handing them to a sender.
	soloAfter = 4
)

// Two lines let the client and the store work at once. More would only make the
// batches smaller, unless the store is so far away that both would sit idle.
const (
	nearLines, farLines = 2, 8
	farAway             = 500 * time.Microsecond
)

var errStoreTimeout = fmt.Errorf("no answer within %v", storeTimeout)

// batcher gathers operations without a timer: one goes out at once if a line
// is free, and they pile up only while every line is busy.
//
// A store may ignore its context, so a sender goroutine calls it. A batch is
// settled by its replies or its timeout, whichever comes first, and that frees
// its line. Only a store that is known to return is ever called by the caller.
type batcher struct {
	*health
	inProcess, bounded bool

	mu       sync.Mutex
	queue    []*batch // not yet sent, oldest first; only the last takes more
	lines    int
	senders  int
	starting bool          // a sender has been started and has yet to take a batch
	alone    int           // operations in a row that met no other
	quickest time.Duration // of all batches so far, which is about the round trip
	spare    [][]Op

	solo      context.Context
	soloUntil time.Time
}

type batch struct {
	ctx         context.Context
	cancel      context.CancelFunc
	stopTimeout func() bool
	ops         []Op
	data        int
	sent        bool

	done    chan struct{} // closed once replies or err is set
	replies []Reply
	err     error
}

// ticket is one operation's place in a batch.
type ticket struct {
	batch *batch
	index int
}

func newBatcher(store Store, config Config) *batcher {
	b := &batcher{health: &health{store: store, config: config}}
	if store, ok := store.(interface{ InProcess() bool }); ok {
		b.inProcess = store.InProcess()
	}
	if store, ok := store.(interface{ Bounded() bool }); ok {
		b.bounded = store.Bounded()
	}
	return b
}

// do performs op and waits a bounded time for its reply.
func (b *batcher) do(op Op) Reply {
	reply, _ := b.doUntil(nil, op)
	return reply
}

// doUntil is do, except that when stop closes it returns a ticket with which
// the reply can still be had.
func (b *batcher) doUntil(stop <-chan struct{}, op Op) (Reply, *ticket) {
	if b.inProcess {
		return b.doDirectly(context.Background(), op), nil
	}
	t := b.add(op, b.bounded && stop == nil)
	if t.batch == nil {
		defer b.freeLine()
		return b.doDirectly(b.soloContext(), op), nil
	}
	if stop != nil {
		select {
		case <-t.batch.done:
		case <-stop:
			return Reply{Err: fmt.Errorf("%w: it had not answered", ErrUnavailable)}, &ticket{t.batch, t.index}
		}
	}
	return t.wait(), nil
}

// soloContext returns a context with about storeTimeout left. Calls share one for
// a while, as a timer for each costs a tenth of a round trip.
func (b *batcher) soloContext() context.Context {
	b.mu.Lock()
	defer b.mu.Unlock()
	if now := time.Now(); now.After(b.soloUntil) {
		var cancel context.CancelFunc
		b.solo, cancel = context.WithTimeout(context.Background(), storeTimeout)
		_ = cancel // it expires by itself
		b.soloUntil = now.Add(storeTimeout / 10)
	}
	return b.solo
}

func (b *batcher) doDirectly(ctx context.Context, op Op) Reply {
	replies, err := b.apply(ctx, []Op{op})
	b.note(replies, err)
	return pick(replies, 0, err)
}

func (t ticket) wait() Reply {
	<-t.batch.done
	return pick(t.batch.replies, t.index, t.batch.err)
}

// pick returns one reply, whose error, if any, is ErrCorrupt or ErrUnavailable.
func pick(replies []Reply, index int, err error) Reply {
	if err == nil {
		if err = replies[index].Err; err == nil || errors.Is(err, ErrCorrupt) {
			return replies[index]
		}
	}
	return Reply{Err: fmt.Errorf("%w: %w", ErrUnavailable, err)}
}

// add queues op. If the caller is alone and may go solo, it gets a line of its
// own in place of a ticket.
func (b *batcher) add(op Op, maySolo bool) ticket {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.alone++; b.lines > 0 || len(b.queue) > 0 {
		b.alone = 0
	}
	if maySolo && b.alone > soloAfter {
		b.lines++
		return ticket{}
	}
	if n := len(b.queue); n == 0 || !b.queue[n-1].fits(op) {
		b.queue = append(b.queue, b.newBatch())
	}
	open := b.queue[len(b.queue)-1]
	open.ops = append(open.ops, op)
	open.data += len(op.Data)
	b.startSender()
	return ticket{open, len(open.ops) - 1}
}

func (t *batch) fits(op Op) bool {
	return len(t.ops) < maxBatchOps && t.data+len(op.Data) <= maxBatchData
}

func (b *batcher) newBatch() *batch {
	t := &batch{done: make(chan struct{})}
	if n := len(b.spare); n > 0 {
		t.ops, b.spare = b.spare[n-1], b.spare[:n-1]
	}
	t.ctx, t.cancel = context.WithTimeout(context.Background(), storeTimeout)
	t.stopTimeout = context.AfterFunc(t.ctx, func() { b.timeOut(t) })
	return t
}

// startSender puts a free line to work. b.mu is held.
func (b *batcher) startSender() {
	if len(b.queue) > 0 && !b.starting && b.lines < b.maxLines() && b.senders < maxSenders {
		b.starting = true
		b.senders++
		go b.send(b.alone == 0)
	}
}

func (b *batcher) maxLines() int {
	if b.quickest >= farAway {
		return farLines
	}
	return nearLines
}

func (b *batcher) freeLine() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.lines--
	b.startSender()
}

// send sends batches until none is waiting or no line is free. In company it
// yields before each, so that callers who are ready to run can join.
func (b *batcher) send(inCompany bool) {
	if inCompany {
		runtime.Gosched()
	}
	b.mu.Lock()
	b.starting = false
	for len(b.queue) > 0 && b.lines < b.maxLines() {
		t := b.queue[0]
		b.queue = slices.Delete(b.queue, 0, 1)
		t.sent = true
		b.lines++
		b.startSender()
		b.mu.Unlock()

		start := time.Now()
		replies, err := b.apply(t.ctx, t.ops)
		took := time.Since(start)
		if t.stopTimeout() {
			b.settle(t, replies, err)
		}
		if len(t.ops) > 1 {
			runtime.Gosched()
		}

		clear(t.ops)
		b.mu.Lock()
		if b.quickest == 0 || took < b.quickest {
			b.quickest = took
		}
		if len(b.spare) <= nearLines {
			b.spare = append(b.spare, t.ops[:0])
		}
	}
	b.senders--
	b.mu.Unlock()
}

func (b *batcher) timeOut(t *batch) {
	b.settle(t, nil, errStoreTimeout)
	b.mu.Lock()
	defer b.mu.Unlock()
	b.startSender()
}

// settle frees t's line, or its place in the queue, and wakes its callers.
func (b *batcher) settle(t *batch, replies []Reply, err error) {
	b.mu.Lock()
	if t.sent {
		b.lines--
	} else {
		b.queue = slices.DeleteFunc(b.queue, func(other *batch) bool { return other == t })
	}
	b.mu.Unlock()
	b.note(replies, err)
	t.replies, t.err = replies, err
	close(t.done)
	t.cancel()
}
