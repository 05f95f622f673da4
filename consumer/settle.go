package consumer

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/handoff"
	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
)

// This file decides what becomes of a delivery. It is acked only when it has
// been handled, or when the broker has confirmed a copy. It is never nacked,
// which would spend a quorum queue's delivery limit.

// settle acts on a job's verdict and frees its slot. Copies are made in the
// background, within the prefetch, so that a broker which blocks publishers does
// not block the slots.
func (s *subscription) settle(j *job, failure *handoff.Failure) {
	defer s.freeSlot()
	switch {
	case failure == nil:
		j.ack()
	case j.session.ctx.Err() != nil: // the broker has it back
	case failure.Blameless && closed(s.stop):
		s.giveBack(j)
	default:
		s.busy.Go(func() {
			delay, outcome := s.next(j, failure)
			if outcome == dedup.DeadLettered {
				s.park(j, failure.Err)
			} else if s.move(j, s.Delay(delay)) {
				s.report(j, outcome, delay, failure.Err)
			}
		})
	}
}

// next counts a failure, and says whether the message is tried again and when.
func (s *subscription) next(j *job, failure *handoff.Failure) (time.Duration, dedup.Outcome) {
	if failure.Blameless {
		return deferDelay, dedup.Deferred
	}
	h := &j.history
	h.Attempts++
	h.Reason = failure.Err.Error()
	if dedup.IsPermanent(failure.Err) || h.Attempts > len(s.config.RetryDelays) {
		return 0, dedup.DeadLettered
	}
	return s.config.RetryDelays[h.Attempts-1], dedup.Retried
}

// giveBack is for a job that shutdown kept from running. Closing the session
// returns it; but a suspect is moved, as that return would count as a crash.
func (s *subscription) giveBack(j *job) {
	if j.lane == suspectLane {
		s.busy.Go(func() { s.move(j, s.Delay(deferDelay)) })
	}
}

func (s *subscription) park(j *job, reason error) {
	j.history.Reason, j.history.ParkedAt = reason.Error(), time.Now()
	if s.move(j, s.Dead()) {
		s.report(j, dedup.DeadLettered, 0, reason)
	}
}

// move copies a delivery to queue and then acks it. It keeps trying for as long
// as the delivery is ours, and reports whether it succeeded.
func (s *subscription) move(j *job, queue string) bool {
	out, unfit := j.copyTo(queue)
	if unfit != nil { // no room for a history, so it cannot be retried
		out = rabbit.BareCopy(&j.delivery, s.Dead())
	}
	for pauses := rabbit.NewBackOff(); j.session.ctx.Err() == nil; {
		var err error
		select {
		case err = <-s.send(out):
		case <-s.abandoned:
			return false
		}
		if err == nil {
			j.ack()
			if unfit != nil {
				s.report(j, dedup.DeadLettered, 0, fmt.Errorf("it cannot be retried: %w", unfit))
			}
			return unfit == nil
		}
		if errors.Is(err, rabbit.ErrUnroutable) { // somebody deleted the queue
			ctx, cancel := context.WithTimeout(s.handlers, setUpTimeout)
			err = errors.Join(err, s.declare(ctx, j.session.conn))
			cancel()
		}
		s.log.Error("consumer: cannot copy a message; holding it", "to", out.Key, "error", err)
		if !sleep(pauses.NextBackOff(), s.stop, j.session.ctx.Done()) {
			break
		}
	}
	return false
}

// send starts to send out. Closing the Sender ends it.
func (s *subscription) send(out *rabbit.Outgoing) <-chan error {
	result := make(chan error, 1)
	go func() {
		_, err := s.sender.Send(out)
		result <- err
	}()
	return result
}

// copyTo returns the job's message, with its history, addressed to queue.
func (j *job) copyTo(queue string) (*rabbit.Outgoing, error) {
	out := rabbit.Copy(&j.delivery, j.history, queue)
	return out, out.Validate(0)
}

func (s *subscription) report(j *job, outcome dedup.Outcome, delay time.Duration, err error) {
	id := rabbit.IDOf(&j.delivery)
	id = id[:min(len(id), rabbit.MaxName)]
	switch outcome {
	case dedup.Retried:
		s.log.Warn("consumer: a message failed and will be retried", "id", id, "attempts", j.history.Attempts, "in", delay, "error", err)
	case dedup.DeadLettered:
		s.log.Error("consumer: a message was parked", "id", id, "attempts", j.history.Attempts, "to", s.Dead(), "error", err)
	}
	if s.config.Observer != nil {
		s.config.Observer(s.handlers, dedup.Event{ID: dedup.ID{Scope: s.name(), Key: id}, Outcome: outcome, Duration: delay, Err: err})
	}
}
