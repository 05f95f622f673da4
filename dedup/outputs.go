package dedup

import (
	"encoding/hex"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/google/uuid"

	"github.com/watermilldedup/watermill-dedup/internal/record"
)

// delivery is an attempt on behalf of a message. It adds what only messages
// have: outputs, which the router publishes after the middleware has returned.
//
// Outputs are stored in the done record and cleared once a delivery is acked.
// Until then, the delivery that is publishing them holds a second, short claim,
// so that a concurrent duplicate waits rather than publish them too.
type delivery struct {
	*attempt
	msg *message.Message
	// settle, if set, is called after the router's verdict on msg.
	settle func(published bool)
}

// acquire wins the claim, or returns the outputs that are still to be
// published: none, for a plain duplicate.
func (d *delivery) acquire() (unpublished []*message.Message, won bool, err error) {
	for {
		done, err := d.attempt.acquire(nil)
		if done == nil {
			return nil, err == nil, err
		}
		if done.Kind != record.Outputs {
			d.report(Duplicate, time.Since(d.began), nil)
			return nil, false, nil
		}
		outputs, err := record.DecodeMessages(done.Payload)
		if err != nil {
			return nil, false, d.refuse(fmt.Errorf("%w: %w", ErrCorrupt, err))
		}
		obstacle := d.startPublishing(done.owner)
		if obstacle == nil {
			d.restoreOutputs(outputs)
			d.report(Republished, time.Since(d.began), nil)
			return outputs, false, nil
		}
		if errors.Is(obstacle, errPublished) {
			continue
		}
		if err := d.wait.pause(obstacle); err != nil {
			return nil, false, d.refuse(err)
		}
	}
}

var errPublished = errors.New("the outputs were published meanwhile")

// startPublishing makes this delivery the publisher of the outputs that author stored.
func (d *delivery) startPublishing(author Owner) error {
	if reply := d.guard.batcher.do(d.publishing(Claim, author)); !reply.Applied {
		if reply.Err != nil {
			return reply.Err
		}
		return ErrBusy
	}
	reply := d.guard.batcher.do(d.op(Read, 0, nil))
	if reply.Err == nil && reply.Record.Owner == author && record.KindOf(reply.Record.Data) == record.Outputs {
		d.clearOnAck(author)
		return nil
	}
	d.guard.batcher.do(d.publishing(Release, author))
	if reply.Err != nil {
		return reply.Err
	}
	return errPublished
}

// completeWith records the work as done together with its outputs.
func (d *delivery) completeWith(outputs []*message.Message) {
	for _, output := range outputs {
		if output != nil && output.UUID == "" {
			output.UUID = uuid.Must(uuid.NewV7()).String() // now, so that every copy has the same
		}
	}
	payload := d.encodeOutputs(outputs)
	if len(payload) > MaxResult {
		// Completing without them could lose them. Stay claimed until the ack.
		d.alarm(Unrecorded, "outputs are too large to store; if publishing them fails, the handler runs again",
			fmt.Errorf("%w: %d bytes, and the limit is %d", ErrResultTooLarge, len(payload), MaxResult))
		d.lease.restart()
		d.startRenewing()
		d.settle = func(published bool) {
			_, _ = d.stopRenewing()
			if published {
				d.complete(record.None, nil)
			} else {
				d.release()
			}
		}
		return
	}
	d.guard.batcher.do(d.publishing(Claim, d.owner))
	d.complete(record.Outputs, payload)
	d.clearOnAck(d.owner)
}

func (d *delivery) clearOnAck(author Owner) {
	d.settle = func(published bool) {
		if published {
			cleared := d.op(Complete, d.retention, record.Body{Sum: d.sum}.Encode())
			cleared.Owner = author
			d.record(cleared, time.Now().Add(storeTimeout))
		}
		d.guard.batcher.do(d.publishing(Release, author))
	}
}

// publishing is an operation on the right to publish author's outputs. Its key is
// random, so it can collide with no key of the user's.
func (d *delivery) publishing(verb Verb, author Owner) Op {
	op := d.op(verb, d.lease.ttl, nil)
	op.ID.Key = "outputs-" + hex.EncodeToString(author[:])
	return op
}

// end ends the attempt, after the router's verdict if outputs depend on it.
// The work's context lives until then, as outputs often carry it.
func (d *delivery) end() {
	if d.settle == nil {
		d.attempt.end()
		return
	}
	watch := d.guard.unacked.add(d.msg)
	acked, nacked := d.msg.Acked(), d.msg.Nacked()
	go func() {
		defer d.attempt.end()
		defer d.guard.unacked.finish(d.msg, watch)
		closing, limit := d.guard.closing, time.NewTimer(d.guard.config.MaxRun)
		defer limit.Stop()
		for {
			select {
			case <-acked:
				// Outputs published in the subscriber's transaction can still be rolled back.
				d.settle(!d.inTransaction())
				return
			case <-closing: // leave a publish in progress the time to finish
				closing = nil
				limit.Reset(time.Second)
				continue
			case <-nacked:
			case <-watch.abandoned:
			case <-limit.C:
			}
			d.settle(false)
			return
		}
	}()
}

// unackedOutputs tracks the messages whose outputs await a verdict. An outer
// Retry can hand such a message in again with no nack between; its first pass
// must then let go, or the second would wait on it.
type unackedOutputs struct {
	count   atomic.Int64
	watches sync.Map // *message.Message to *outputWatch
}

type outputWatch struct{ abandoned, finished chan struct{} }

func (u *unackedOutputs) add(msg *message.Message) *outputWatch {
	watch := &outputWatch{abandoned: make(chan struct{}), finished: make(chan struct{})}
	u.count.Add(1)
	u.watches.Store(msg, watch)
	return watch
}

func (u *unackedOutputs) finish(msg *message.Message, watch *outputWatch) {
	u.watches.CompareAndDelete(msg, watch)
	u.count.Add(-1)
	close(watch.finished)
}

func (u *unackedOutputs) abandon(msg *message.Message) {
	if u.count.Load() == 0 {
		return
	}
	found, _ := u.watches.LoadAndDelete(msg)
	if watch, ok := found.(*outputWatch); ok {
		close(watch.abandoned)
		<-watch.finished
	}
}
