package consumer

import (
	"context"
	"strconv"
	"sync"
	"time"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/policy"
	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
	"github.com/watermilldedup/watermill-dedup/internal/stableid"
)

// ownReturnsWithin is how soon after a reconnect a redelivery is taken for one
// that went back with this process's own connection.
const ownReturnsWithin = 5 * time.Second

// secureSilence is how long the start waits for a counted message. Another
// consumer may have got it.
const secureSilence = time.Second

// open opens the lanes, and returns once the redeliveries at their heads have
// been copied. No handler runs meanwhile. However a process ends after that, it
// has added one return at most to any message.
func (s *session) open() error {
	s.sub.scheduler.hold()
	defer s.sub.scheduler.release()
	for _, l := range s.lanes() {
		state, err := s.inspect(l.queue)
		if err != nil {
			return err
		}
		l.backlog = state.Messages
	}
	progress, progressed := int64(0), time.Now()
	for s.stopping.Err() == nil && time.Since(progressed) < secureSilence+copyPatience {
		if err := s.adjust(); err != nil {
			return err
		}
		delivered, cleared := int64(0), true
		for _, l := range s.lanes() {
			count := l.delivered.Load()
			delivered += count
			cleared = cleared && (!l.open() || l == s.suspects || l.headCleared.Load() || count >= int64(l.backlog))
		}
		if delivered > progress {
			progress, progressed = delivered, time.Now()
		}
		if (cleared || time.Since(progressed) > secureSilence) && s.securing.Load() == 0 {
			break
		}
		time.Sleep(pollEvery)
	}
	// The reply shows that the broker has read the acks before it.
	s.acks.flush()
	_, err := s.inspect(s.main.queue)
	return err
}

// admit asks the policy whether a delivery may run as it is.
func (s *subscription) admit(j *job) {
	l, session := j.lane, j.lane.session
	arrival := policy.Arrival{Source: l.source, Redelivered: j.delivery.Redelivered, Trusting: s.trusting.Load(), Now: time.Now()}
	if arrival.Redelivered {
		// Only one suspect was in hand, so only the first can be our own.
		first := l.source != policy.FromSuspect || l.delivered.Load() == 0
		arrival.Survived = session.resumed && first && arrival.Now.Sub(session.began) < ownReturnsWithin
	}
	if arrival.Redelivered && s.policy.InPlace(l.source) {
		arrival.ReturnsInPlace = s.returnsInPlace(j)
	}

	decision := s.policy.OnArrival(j.history, arrival)
	j.history = decision.History
	switch {
	case decision.Action == policy.Run || decision.Action == policy.Look:
		j.looking = decision.Action == policy.Look
		s.scheduler.add(j)
	case arrival.Redelivered:
		s.secure(j, decision)
		return
	default:
		go s.divert(j, decision)
	}
	l.headCleared.Store(true)
}

// secure diverts a redelivery while no handler may start. Were one to crash the
// process first, again and again, the message would run through its delivery limit.
func (s *subscription) secure(j *job, decision policy.Decision) {
	session := j.lane.session
	session.securing.Add(1)
	s.scheduler.hold()
	release := sync.OnceFunc(func() {
		s.scheduler.release()
		session.securing.Add(-1)
	})
	if s.copier.blocked() != nil {
		release()
	}
	go func() {
		defer release()
		defer time.AfterFunc(copyPatience, release).Stop()
		s.divert(j, decision)
	}()
}

// divert moves a delivery that has not run. A broker that is short of memory
// takes no copies until its queues are drained; then one that is due runs as it
// is, and a late copy is a duplicate.
func (s *subscription) divert(j *job, decision policy.Decision) {
	if decision.Action == policy.Park || j.history.Due.After(time.Now()) {
		s.move(j, decision, time.Now())
	} else if !s.moveInTime(j, decision) {
		s.scheduler.add(j)
	}
}

// returnsInPlace counts a redelivery that cannot be copied. The count is a quorum
// queue's own or, for a classic queue, a row of marks in the store.
func (s *subscription) returnsInPlace(j *job) int {
	if returns, known := j.brokersCount(); known || s.config.Guard == nil {
		return returns
	}
	identity := stableid.UUID(s.name(), rabbit.IDOf(&j.delivery), string(j.delivery.Body))
	for n := 1; n < policy.MaxReturnsInPlace; n++ {
		mark := dedup.Call{Scope: "consumer-returns", Key: identity + "-" + strconv.Itoa(n), Retention: 24 * time.Hour, Wait: dedup.NoWait}
		result, _ := s.config.Guard.Do(s.handlers, mark, func(context.Context) ([]byte, error) { return nil, nil })
		if !result.Replayed {
			return n
		}
	}
	return policy.MaxReturnsInPlace
}
