package consumer

import (
	"errors"
	"sync"
	"time"

	"github.com/watermilldedup/watermill-dedup/internal/policy"
)

var errNoWaitQueues = errors.New("the message is delayed, and the consumer's user may not declare the queues that it would wait in")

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
	for _, l := range s.lanes {
		state, err := s.inspect(l.queue.name)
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
		for _, l := range s.lanes {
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
	_, err := s.inspect(s.main.queue.name)
	return err
}

// admit sends a delivery on its way.
func (s *subscription) admit(j *job) {
	decision := s.onArrival(j)
	j.history = decision.History
	switch {
	case decision.Action == policy.Look:
		j.looking = true
		s.scheduler.add(j)
	case decision.Action == policy.Run:
		s.enqueue(j)
	case j.delivery.Redelivered:
		s.secure(j, decision)
		return
	default:
		s.divert(j, decision)
	}
	j.lane.headCleared.Store(true)
}

// onArrival asks the policy whether a delivery may run as it is.
func (s *subscription) onArrival(j *job) policy.Decision {
	l, session, now := j.lane, j.lane.session, time.Now()
	switch {
	case j.unreadable != nil:
		return policy.Parked(j.history, j.unreadable, now)
	case !s.hasHelpers && j.history.Due.After(now):
		return policy.Parked(j.history, errNoWaitQueues, now)
	}
	arrival := policy.Arrival{Source: l.source, Redelivered: j.delivery.Redelivered, Trusting: s.trusting.Load(), Now: now}
	if arrival.Redelivered {
		// Only one suspect was in hand, so only the first can be our own.
		first := l.source != policy.FromSuspect || l.delivered.Load() == 0
		arrival.Survived = session.link.resumed && first && now.Sub(session.began) < ownReturnsWithin
		arrival.NearLimit = s.nearLimit(j)
	}
	return s.policy.OnArrival(j.history, arrival)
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
	overdue := time.AfterFunc(copyPatience, release)
	j.afterEnd = func() {
		overdue.Stop()
		release()
	}
	s.divert(j, decision)
}

// divert moves a delivery that has not run. A broker that is short of memory
// takes no copies until its queues are drained; then one that is due runs as it
// is, and a late copy is a duplicate.
func (s *subscription) divert(j *job, decision policy.Decision) {
	if decision.Action == policy.Park || j.history.Due.After(time.Now()) {
		s.moveInOrder(j, decision)
		return
	}
	go func() {
		if !s.moveInTime(j, decision) {
			s.enqueue(j)
		}
	}()
}
