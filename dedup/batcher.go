package dedup

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

const (
	storeTimeout = 5 * time.Second // for a batch, from its first operation to its replies
	maxLines     = 2               // batches in flight, so that the client and the store work at once
	maxSenders   = 32              // store calls outstanding, counting those that timed out and hang
	maxBatchOps  = 512
	maxBatchData = 2 << 20
)

var errStoreTimeout = fmt.Errorf("no answer within %v", storeTimeout)

// batcher gathers operations without a timer: one goes out at once if a line
// is free, and they pile up only while every line is busy.
//
// A store may ignore its context, so nobody waits on Apply itself. A batch is
// settled by its replies or its timeout, whichever comes first, and that frees
// its line.
type batcher struct {
	store     Store
	inProcess bool
	config    Config
	downSince atomic.Pointer[time.Time] // nil while the store answers

	mu       sync.Mutex
	queue    []*batch // not yet sent, oldest first; only the last takes more
	lines    int
	senders  int
	starting bool // a sender has been started and has yet to take a batch
	sizeHint int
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
	_, inProcess := store.(interface{ InProcess() })
	return &batcher{store: store, inProcess: inProcess, config: config}
}

// do performs op and waits at most storeTimeout for its reply.
func (b *batcher) do(op Op) Reply {
	reply, _ := b.doUntil(nil, op)
	return reply
}

// doUntil is do, except that when stop closes it returns a ticket with which
// the reply can still be had.
func (b *batcher) doUntil(stop <-chan struct{}, op Op) (Reply, *ticket) {
	if b.inProcess {
		replies, err := b.apply(context.Background(), []Op{op})
		b.noteHealth(replies, err)
		return pick(replies, 0, err), nil
	}
	t := b.add(op)
	if stop != nil {
		select {
		case <-t.batch.done:
		case <-stop:
			return Reply{Err: fmt.Errorf("%w: it had not answered", ErrUnavailable)}, &ticket{t.batch, t.index}
		}
	}
	return t.wait(), nil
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

func (b *batcher) add(op Op) ticket {
	b.mu.Lock()
	defer b.mu.Unlock()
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
	t := &batch{ops: make([]Op, 0, b.sizeHint), done: make(chan struct{})}
	t.ctx, t.cancel = context.WithTimeout(context.Background(), storeTimeout)
	t.stopTimeout = context.AfterFunc(t.ctx, func() { b.timeOut(t) })
	return t
}

// startSender puts a free line to work. b.mu is held.
func (b *batcher) startSender() {
	if len(b.queue) > 0 && !b.starting && b.lines < maxLines && b.senders < maxSenders {
		b.starting = true
		b.senders++
		go b.send()
	}
}

// send sends batches until none is waiting or no line is free.
func (b *batcher) send() {
	b.mu.Lock()
	b.starting = false
	for len(b.queue) > 0 && b.lines < maxLines {
		t := b.queue[0]
		b.queue = slices.Delete(b.queue, 0, 1)
		t.sent = true
		b.lines++
		b.sizeHint = len(t.ops)
		b.startSender()
		b.mu.Unlock()

		replies, err := b.apply(t.ctx, t.ops)
		inTime := t.stopTimeout()
		if inTime {
			b.settle(t, replies, err)
		}

		b.mu.Lock()
		if inTime {
			b.lines--
		}
	}
	b.senders--
	b.mu.Unlock()
}

func (b *batcher) timeOut(t *batch) {
	b.mu.Lock()
	if t.sent {
		b.lines--
		b.startSender()
	} else {
		b.queue = slices.DeleteFunc(b.queue, func(other *batch) bool { return other == t })
	}
	b.mu.Unlock()
	b.settle(t, nil, errStoreTimeout)
}

func (b *batcher) settle(t *batch, replies []Reply, err error) {
	b.noteHealth(replies, err)
	t.replies, t.err = replies, err
	close(t.done)
	t.cancel()
}

func (b *batcher) apply(ctx context.Context, ops []Op) ([]Reply, error) {
	var start time.Time
	if b.config.Observer != nil {
		start = time.Now()
	}
	replies, err := b.store.Apply(ctx, ops)
	if err == nil && len(replies) != len(ops) {
		err = fmt.Errorf("it gave %d replies to %d operations", len(replies), len(ops))
	}
	if b.config.Observer != nil {
		b.config.Observer(ctx, Event{
			ID: ID{Namespace: b.config.Namespace}, Outcome: StoreCall,
			Duration: time.Since(start), Count: len(ops), Err: firstFailure(replies, err),
		})
	}
	return replies, err
}

// noteHealth logs the start and the end of an outage, not each failure in it.
func (b *batcher) noteHealth(replies []Reply, err error) {
	since := b.downSince.Load()
	err = firstFailure(replies, err)
	switch {
	case err != nil && since == nil:
		if b.downSince.CompareAndSwap(nil, new(time.Now())) {
			b.config.Logger.Warn("dedup: the store is failing; work is held", "namespace", b.config.Namespace, "error", err)
		}
	case err == nil && since != nil && time.Since(*since) > time.Second:
		if b.downSince.CompareAndSwap(since, nil) {
			b.config.Logger.Info("dedup: the store works again", "namespace", b.config.Namespace)
		}
	}
}

// outage is how long the store has been failing.
func (b *batcher) outage() time.Duration {
	if since := b.downSince.Load(); since != nil {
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
