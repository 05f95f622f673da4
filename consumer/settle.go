package consumer

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/clock"
	"github.com/watermilldedup/watermill-dedup/internal/invoke"
	"github.com/watermilldedup/watermill-dedup/internal/policy"
	"github.com/watermilldedup/watermill-dedup/internal/usercode"
)

// This file carries out the policy's decisions. A delivery is acked only when it
// has been handled, or when the broker has confirmed a copy. A failure is never
// nacked, which would spend a quorum queue's delivery limit.

// settle acts on the result of a job's run. Copies are made in the background,
// within the window, so that a broker which blocks publishers blocks no worker.
func (s *subscription) settle(j *job, result invoke.Result) {
	session := j.lane.session
	if result.Err != nil && (errors.Is(result.Err, errStopped) || s.handlers.Err() != nil) {
		session.returnLater(j)
		return
	}
	j.identity = result.ID
	if !j.looking {
		s.reportAge(j)
	}
	// A message that came with no trace stays in the one that its first run began.
	if _, sent := j.delivery.Headers[invoke.TraceKey]; !sent {
		j.history.Trace = cmp.Or(result.Trace, j.history.Trace)
	}
	ran := !j.looking && !result.Skipped && !dedup.VerdictOf(result.Err).Refusal
	outage := ran && s.learnFrom(j, result.Err)
	if result.Err != nil && session.alive.Err() != nil {
		if ran {
			s.late.add(j, result)
		}
		j.drop()
		return
	}

	now := time.Now()
	decision := s.policy.OnVerdict(j.history, policy.Result{
		Source: j.lane.source, Err: result.Err, Looked: j.looking, Outage: outage, Retention: result.Retention, Started: j.started, Now: now,
	})
	if outage {
		s.outage.held(now.Add(decision.Delay))
	}
	switch {
	case decision.Action == policy.Ack:
		j.ack()
	case decision.Action == policy.Wait && j.lane.inPlace:
		go s.waitInPlace(j, decision)
	default:
		go s.move(j, decision, now)
	}
}

// learnFrom notes what a handler's run says about the process and its
// dependencies, and reports whether its failure is put down to an outage.
func (s *subscription) learnFrom(j *job, err error) (outage bool) {
	s.health.storeWorks()
	if j.lane.source == policy.FromSuspect {
		s.trusting.Store(true)
	}
	switch dedup.VerdictOf(err).Kind {
	case dedup.VerdictDone:
		if s.outage.succeeded(j.started) {
			s.scheduler.reconsider()
		}
	case dedup.VerdictRetry, dedup.VerdictRetryAfter:
		return s.outage.failed(j, err)
	}
	return false
}

func (s *subscription) waitInPlace(j *job, decision policy.Decision) {
	j.history = decision.History
	s.report(j, decision)
	if clock.Sleep(j.lane.session.stopping, decision.Delay) {
		s.scheduler.add(j)
	} else {
		j.lane.session.returnLater(j)
	}
}

// giveBack returns a job that has not run. From the main queue that is a plain
// return, which is not counted. From a queue of ours it would be, so there a copy
// takes its place.
func (s *subscription) giveBack(j *job) {
	switch {
	case j.lane.session.alive.Err() != nil || j.lane.inPlace:
		j.drop()
	case j.lane.source == policy.FromMain || j.wasShed():
		j.requeue()
	default:
		go func() {
			if !s.moveInTime(j, policy.Decision{Action: policy.Wait, History: j.history}) {
				j.requeue()
			}
		}()
	}
}

// move copies a job as decided at now, and then acks it. It keeps trying for as
// long as the delivery is ours.
func (s *subscription) move(j *job, decision policy.Decision, now time.Time) {
	session := j.lane.session
	made, err := s.copier.copy(session.alive, session.stopping, order{delivery: j.delivery, key: j.key, decision: decision, now: now, mayPark: true})
	if err != nil {
		j.drop()
		return
	}
	s.moved(j, made)
}

// moveInTime is move with a limit. If it returns false, the job is still in hand.
func (s *subscription) moveInTime(j *job, decision policy.Decision) bool {
	if s.copier.blocked() != nil {
		return false
	}
	ctx, cancel := context.WithTimeout(j.lane.session.alive, copyPatience)
	defer cancel()
	// A message with no room for a history goes uncopied for as long as that is safe.
	returns, _ := j.brokersCount()
	made, err := s.copier.copy(ctx, ctx, order{delivery: j.delivery, decision: decision, now: time.Now(), mayPark: returns >= defaultDeliveryLimit/2})
	if err == nil {
		s.moved(j, made)
	}
	return err == nil
}

// moved finishes a job whose copy has been confirmed.
func (s *subscription) moved(j *job, made policy.Decision) {
	if made.Action == policy.Park && s.config.OnParked != nil {
		s.callOnParked(j, made.Err)
	}
	s.report(j, made)
	j.ack()
}

func (s *subscription) callOnParked(j *job, reason error) {
	msg := s.anyMessage(j)
	usercode.Notify(s.log, "OnParked", func() { s.config.OnParked(msg, reason) })
}
