package consumer

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/handoff"
	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
)

// How long a message may wait in its slot before the broker is asked to hold it.
const (
	ownerWait = 50 * time.Millisecond // enough for a twin that is about to finish
	storeWait = time.Minute           // no other message could use the slot
)

// job is a delivery, tied to the session that can ack it.
type job struct {
	session  *session
	lane     laneKind
	delivery amqp.Delivery
	history  rabbit.History
	returned chan struct{} // the worker's; signalled when the handler returns
}

func (s *subscription) newJob(session *session, lane laneKind, delivery amqp.Delivery) *job {
	j := &job{session: session, lane: lane, delivery: delivery}
	if lane != mainLane { // there, such headers are the producer's, and mean nothing
		j.history = s.Restore(&j.delivery)
	}
	return j
}

func (j *job) ack() { j.session.acks.finish(j.delivery.DeliveryTag) }

// trial is the context of one try at a job.
type trial struct {
	context.Context
	note     handoff.Note
	returned chan struct{}
	failed   bool // set before returned is signalled
}

type trialKey struct{}

func (t *trial) Value(key any) any {
	switch key.(type) {
	case handoff.ContextKey:
		return &t.note
	case trialKey:
		return t
	}
	return t.Context.Value(key)
}

var errStopped = &handoff.Failure{Err: errors.New("the consumer stopped"), Blameless: true}

// try hands the job's message out once, and returns nil if it was handled.
func (s *subscription) try(j *job) *handoff.Failure {
	if closed(s.stop) || j.session.ctx.Err() != nil {
		return errStopped
	}
	msg, err := s.unmarshal(j.delivery)
	if err != nil {
		return &handoff.Failure{Err: dedup.Permanent(fmt.Errorf("the message cannot be decoded: %w", err))}
	}

	t := &trial{Context: s.handlers, note: handoff.Note{Stop: s.stop, OwnerWait: ownerWait, StoreWait: storeWait}}
	if j.lane == suspectLane {
		t.note.StoreWait = ownerWait // while it is in hand, a lost connection counts against it
	}
	var acked, nacked <-chan struct{}
	if s.untilReturn {
		t.returned = j.returned
	} else {
		var cancel context.CancelFunc
		t.Context, cancel = context.WithCancel(s.handlers)
		defer cancel()
		acked, nacked = msg.Acked(), msg.Nacked()
	}
	msg.SetContext(t)

	select {
	case s.out <- msg:
	case <-s.stop:
		return errStopped
	}
	select {
	case <-t.returned:
		if !t.failed {
			return nil
		}
	case <-acked:
		return nil
	case <-nacked:
	case <-s.abandoned:
	}
	if s.handlers.Err() != nil {
		return errStopped
	}
	return new(t.note.Failure())
}

func (s *subscription) unmarshal(delivery amqp.Delivery) (msg *message.Message, err error) {
	defer func() {
		if value := recover(); value != nil {
			err = fmt.Errorf("the marshaler panicked: %v", value)
		}
	}()
	delivery.Body = bytes.Clone(delivery.Body) // a retry must not see what a handler wrote into it
	if msg, err = s.config.Marshaler.Unmarshal(delivery); msg == nil && err == nil {
		err = errors.New("the marshaler returned no message")
	}
	return msg, err
}
