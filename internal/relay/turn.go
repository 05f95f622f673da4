package relay

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/watermilldedup/watermill-dedup/internal/outboxdb"
)

const (
	// A turn starts no new batch after turnLength, nor beyond turnEvents, so that
	// other topics get theirs.
	turnLength = 2 * time.Second
	turnEvents = 16 << 10
	// Batches start small and grow, so that a slow publisher is never given more
	// than it can finish in time.
	firstBatch  = 64
	batchGrowth = 4
	// maxLargeBytes bounds the memory held by events that are larger than a batch.
	// Only they wait for it, so they cannot hold up topics of ordinary events.
	maxLargeBytes = 64 << 20
)

// errGone means that an event has been deleted since it was listed, or that the
// lease has been lost.
var errGone = errors.New("the events are gone")

// turn is one visit to a topic. Its own goroutine has it until it is finished.
type turn struct {
	relay *relay
	topic string
	retry bool

	failures int64  // It counts the topic's failed turns since an event last left.
	eventID  string // It names the first event of the batch in hand.
	more     bool   // It is set if events may be left.
	err      error
}

// run publishes the topic's oldest events. It starts no batch once stopping is
// closed, and gives up the one in hand when ctx ends.
func (t *turn) run(ctx context.Context, stopping <-chan struct{}) error {
	size, limit := firstBatch, turnEvents
	if t.retry {
		size, limit = 1, firstBatch
	}
	// The list is read once. Asking for "the events after the last one" would
	// find the end of a transaction that has just committed, and miss its start.
	var pending []outboxdb.Entry
	err := t.query(ctx, func() (err error) {
		pending, err = t.relay.tables.List(ctx, t.relay.owner, t.topic, limit)
		return err
	})
	t.more = len(pending) == limit

	suspects := 0 // This many of the pending events were in a batch that failed.
	for began := time.Now(); err == nil && len(pending) > 0; {
		if closed(stopping) || time.Since(began) > turnLength {
			t.more = true
			break
		}
		batch := outboxdb.Batch(pending, size)
		err = t.send(ctx, batch)
		switch {
		case err == nil:
			pending = pending[len(batch):]
			suspects -= len(batch)
			if suspects <= 0 {
				size = batchGrowth * len(batch)
			}
			t.failures = 0
		case len(batch) > 1 && (errors.As(err, new(refusal)) || errors.Is(err, outboxdb.ErrCorrupt)):
			// A publisher does not say which event failed. Sending them one at a time
			// lets those ahead of it leave, and repeats none of those behind it.
			t.relay.Logger.Warn("dedup: the outbox cannot publish a batch, and will try its events one at a time", "topic", t.topic, "error", err)
			size, suspects, err = 1, len(batch), nil
		}
	}
	if errors.Is(err, errGone) || ctx.Err() != nil {
		return nil // Neither is the topic's fault.
	}
	return err
}

// send reads a batch, publishes it and deletes it. Each try reads it afresh, as a
// publisher may change the messages that it is given.
func (t *turn) send(ctx context.Context, batch []outboxdb.Entry) error {
	t.eventID = ""
	release, err := t.reserve(ctx, batch[0].Size)
	if err != nil {
		return err
	}
	var events []*message.Message
	err = t.query(ctx, func() (err error) {
		events, err = t.relay.tables.Read(ctx, t.relay.owner, t.topic, batch)
		return err
	})
	if err == nil && len(events) < len(batch) {
		err = errGone
	}
	if err != nil {
		release()
		return err
	}
	t.eventID = events[0].UUID
	if err := t.relay.publisher.publish(ctx, t.topic, events, release); err != nil {
		return err
	}
	return t.query(ctx, func() error { return t.relay.tables.Delete(ctx, t.topic, batch) })
}

// reserve waits until there is memory for an event of size bytes.
func (t *turn) reserve(ctx context.Context, size int64) (release func(), err error) {
	if size <= outboxdb.BatchBytes {
		return func() {}, nil
	}
	ctx, cancel := context.WithTimeout(ctx, t.relay.PublishTimeout)
	defer cancel()
	size = min(size, maxLargeBytes)
	if err := t.relay.largeBytes.Acquire(ctx, size); err != nil {
		return nil, fmt.Errorf("wait for other large events to be published: %w", err)
	}
	return func() { t.relay.largeBytes.Release(size) }, nil
}

// query runs fn when the turns may use another connection.
func (t *turn) query(ctx context.Context, fn func() error) error {
	if err := t.relay.statements.Acquire(ctx, 1); err != nil {
		return err
	}
	defer t.relay.statements.Release(1)
	return fn()
}

func closed(signal <-chan struct{}) bool {
	select {
	case <-signal:
		return true
	default:
		return false
	}
}
