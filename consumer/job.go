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
}

func (s *subscription) newJob(session *session, lane laneKind, delivery amqp.Delivery) *job {
	j := &job{session: session, lane: lane, delivery: delivery}
	if lane != mainLane { // there, such headers are the producer's, and mean nothing
		j.history = s.Restore(&j.delivery)
	}
	return j
}

func (j *job) ack() { j.session.acks.finish(j.delivery.DeliveryTag) }

// trial is one try at a job, and its message's context.
type trial struct {
	context.Context
	note    handoff.Note
	job     *job
	verdict func(*job, *handoff.Failure)
}

type trialKey struct{}

func (t *trial) Value(key any) any {
	switch key.(type) {
	case handoff.ContextKey, handoff.PeekKey:
		return &t.note
	case trialKey:
		return t
	}
	return t.Context.Value(key)
}

var errStopped = &handoff.Failure{Err: errors.New("the consumer stopped"), Blameless: true}

// try hands the job's message out once. It calls verdict, now or later, with nil
// if the message was handled.
func (s *subscription) try(j *job, verdict func(*job, *handoff.Failure)) {
	msg, err := s.unmarshal(j.delivery)
	s.sending.RLock()
	defer s.sending.RUnlock()
	if closed(s.stop) || j.session.ctx.Err() != nil {
		verdict(j, errStopped)
		return
	}
	if err != nil {
		verdict(j, &handoff.Failure{Err: dedup.Permanent(fmt.Errorf("the message cannot be decoded: %w", err))})
		return
	}
	t := &trial{Context: s.handlers, job: j, verdict: verdict, note: handoff.Note{Stop: s.stop, OwnerWait: ownerWait, StoreWait: storeWait}}
	if j.lane == suspectLane {
		t.note.StoreWait = ownerWait // while it is in hand, a lost connection counts against it
	}
	msg.SetContext(t)
	if s.captured {
		s.out <- msg // there is room for every slot
	} else {
		s.watch(t, msg)
	}
}

// watch hands msg to a router that is not ours, and takes its ack or nack as the verdict.
func (s *subscription) watch(t *trial, msg *message.Message) {
	ctx, cancel := context.WithCancel(t.Context)
	t.Context = ctx
	acked, nacked := msg.Acked(), msg.Nacked()
	select {
	case s.out <- msg:
	case <-s.stop:
		cancel()
		t.verdict(t.job, errStopped)
		return
	}
	go func() {
		defer cancel()
		select {
		case <-acked:
		case <-nacked:
		case <-s.abandoned:
		}
		s.conclude(t, closed(acked))
	}()
}

func (s *subscription) conclude(t *trial, handled bool) {
	switch {
	case handled:
		t.verdict(t.job, nil)
	case s.handlers.Err() != nil:
		t.verdict(t.job, errStopped)
	default:
		t.verdict(t.job, new(t.note.Failure()))
	}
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
