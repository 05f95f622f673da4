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
	// directAfter is how many operations in a row must have met no other before
	// their callers call the store themselves.
	directAfter = 4
)

// Two batches in flight let the client and the store work at once. More would only
// make the batches smaller, unless the store is so far away that both would sit idle.
const (
	nearInFlight, farInFlight = 2, 8
	farAway                   = 500 * time.Microsecond
	// hangingAfter is when the batches that are out should no longer hold up the next.
	hangingAfter = 100 * time.Millisecond
	// roundTripFade is the share by which the estimate of the round trip grows with
	// each slower batch, so that one quick batch is soon forgotten.
	roundTripFade = 1024
)

var (
	errStoreTimeout = fmt.Errorf("no answer within %v", storeTimeout)
	errNoAnswerYet  = fmt.Errorf("%w: it had not answered", ErrUnavailable)
)

// batcher gathers operations without a timer: one goes out at once unless the store
// has its fill of batches, and they pile up only then.
//
// A store may ignore its context, so a sender goroutine calls it. A batch is
// settled by its replies or its timeout, whichever comes first. Only a store that
// is known to return is ever called by the caller, and then only by one who is
// alone. That makes such a caller about 1.6 times as fast.
type batcher struct {
	*monitor
	inProcess, bounded bool

	mu        sync.Mutex
	queue     []*batch // not yet sent, oldest first; only the last takes more
	inFlight  int
	senders   int
	starting  bool // a sender has been started and has yet to take a batch
	alone     int  // operations in a row that met no other
	spare     [][]Op
	lastSent  time.Time
	roundTrip time.Duration // about the quickest of the recent batches that succeeded

	directCtx   context.Context
	directUntil time.Time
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

func newBatcher(store Store, layer *Layer) *batcher {
	b := &batcher{monitor: &monitor{store: store, layer: layer}}
	if store, ok := store.(InProcessStore); ok {
		b.inProcess = store.InProcess()
	}
	if store, ok := store.(BoundedStore); ok {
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
	t := b.add(b.bounded && stop == nil, op)
	if t.batch == nil {
		defer b.endDirectCall()
		return b.doDirectly(b.directContext(), op), nil
	}
	if stop != nil {
		select {
		case <-t.batch.done:
		case <-stop:
			return Reply{Err: errNoAnswerYet}, &ticket{t.batch, t.index}
		}
	}
	return t.wait(), nil
}

// doBoth performs two operations in one batch.
func (b *batcher) doBoth(first, second Op) (Reply, Reply) {
	if b.inProcess {
		return b.do(first), b.do(second)
	}
	t := b.add(b.bounded, first, second)
	if t.batch != nil {
		return t.wait(), ticket{t.batch, t.index + 1}.wait()
	}
	defer b.endDirectCall()
	replies, err := b.apply(b.directContext(), []Op{first, second})
	b.logOutage(replies, err)
	return pick(replies, 0, err), pick(replies, 1, err)
}

// directContext returns a context with about storeTimeout left. Calls share one for
// a while, as a timer for each costs a tenth of a round trip.
func (b *batcher) directContext() context.Context {
	b.mu.Lock()
	defer b.mu.Unlock()
	if now := time.Now(); now.After(b.directUntil) {
		var cancel context.CancelFunc
		b.directCtx, cancel = context.WithTimeout(context.Background(), storeTimeout)
		_ = cancel // it expires by itself
		b.directUntil = now.Add(storeTimeout / 10)
	}
	return b.directCtx
}

// singleOps spares a direct call the slice that it passes to the store.
var singleOps = sync.Pool{New: func() any { return new([1]Op) }}

func (b *batcher) doDirectly(ctx context.Context, op Op) Reply {
	ops := singleOps.Get().(*[1]Op)
	ops[0] = op
	replies, err := b.apply(ctx, ops[:])
	ops[0] = Op{}
	singleOps.Put(ops)
	b.logOutage(replies, err)
	return pick(replies, 0, err)
}

func (t ticket) wait() Reply {
	<-t.batch.done
	return pick(t.batch.replies, t.index, t.batch.err)
}

// pick returns one reply, whose error, if any, is ErrCorrupt or ErrUnavailable.
func pick(replies []Reply, index int, err error) Reply {
	if err == nil {
		reply := replies[index]
		if reply.Err == nil || errors.Is(reply.Err, ErrCorrupt) {
			return reply
		}
		err = reply.Err
	}
	return Reply{Err: fmt.Errorf("%w: %w", ErrUnavailable, err)}
}

// add queues ops in one batch, and returns the ticket of the first. If the caller is
// alone and may call the store itself, it gets an empty ticket and must call
// endDirectCall afterwards.
func (b *batcher) add(mayGoDirect bool, ops ...Op) ticket {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.alone++
	if b.inFlight > 0 || len(b.queue) > 0 {
		b.alone = 0
	}
	if mayGoDirect && b.alone > directAfter {
		b.inFlight++
		return ticket{}
	}
	data := 0
	for i := range ops {
		data += len(ops[i].Data)
	}
	if n := len(b.queue); n == 0 || !b.queue[n-1].fits(len(ops), data) {
		b.queue = append(b.queue, b.newBatch())
	}
	open := b.queue[len(b.queue)-1]
	open.ops = append(open.ops, ops...)
	open.data += data
	b.startSender()
	return ticket{open, len(open.ops) - len(ops)}
}

func (t *batch) fits(ops, data int) bool {
	return len(t.ops)+ops <= maxBatchOps && t.data+data <= maxBatchData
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

// startSender starts a sender if there is a batch and room for it. b.mu is held.
func (b *batcher) startSender() {
	if len(b.queue) > 0 && !b.starting && b.hasRoom() && b.senders < maxSenders {
		b.starting = true
		b.senders++
		go b.send(b.alone == 0)
	}
}

// hasRoom reports whether another batch may go out. b.mu is held.
func (b *batcher) hasRoom() bool {
	if b.inFlight < nearInFlight {
		return true
	}
	return b.inFlight < farInFlight && (b.roundTrip >= farAway || time.Since(b.lastSent) >= hangingAfter)
}

// noteRoundTrip takes in how long a batch took. b.mu is held.
func (b *batcher) noteRoundTrip(took time.Duration) {
	if b.roundTrip == 0 {
		b.roundTrip = took
	}
	b.roundTrip = min(took, b.roundTrip+b.roundTrip/roundTripFade+1)
}

func (b *batcher) endDirectCall() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.inFlight--
	b.startSender()
}

// send sends batches until none is waiting or too many are out. In company it
// yields before each, so that callers who are ready to run can join.
func (b *batcher) send(inCompany bool) {
	if inCompany {
		runtime.Gosched()
	}
	b.mu.Lock()
	b.starting = false
	for len(b.queue) > 0 && b.hasRoom() {
		t := b.queue[0]
		b.queue = slices.Delete(b.queue, 0, 1)
		t.sent = true
		start := time.Now()
		b.lastSent = start
		b.inFlight++
		b.startSender()
		b.mu.Unlock()

		replies, err := b.apply(t.ctx, t.ops)
		took, failed := time.Since(start), firstFailure(replies, err) != nil
		if t.stopTimeout() {
			b.settle(t, replies, err)
		}
		if len(t.ops) > 1 {
			runtime.Gosched()
		}

		clear(t.ops)
		b.mu.Lock()
		if !failed {
			b.noteRoundTrip(took)
		}
		if len(b.spare) < farInFlight {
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

// settle takes t out of flight, or out of the queue, and wakes its callers.
func (b *batcher) settle(t *batch, replies []Reply, err error) {
	b.mu.Lock()
	if t.sent {
		b.inFlight--
	} else {
		b.queue = slices.DeleteFunc(b.queue, func(other *batch) bool { return other == t })
	}
	b.mu.Unlock()
	b.logOutage(replies, err)
	t.replies, t.err = replies, err
	close(t.done)
	t.cancel()
}
