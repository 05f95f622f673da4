package consumer

import (
	"slices"
	"time"

	"github.com/watermilldedup/watermill-dedup/internal/clock"
)

// ackLinger is for a busy quorum queue, whose last acks wait in the channel and
// would be dropped if it closed at once.
const ackLinger = 50 * time.Millisecond

// windDown gives back what has not started, and waits for the rest.
//
// An ordered lane stays open, and its messages go back when the channel closes. Only
// that returns them to the head of the queue before another consumer can start.
func (s *session) windDown() {
	for _, l := range s.lanes {
		if l.inPlace || s.alive.Err() != nil {
			continue
		}
		if err := l.close(); err != nil {
			s.end(err)
		}
	}
	// Each ack would bring another message, only for it to go back.
	s.acks.hold(s.main.inPlace)
	defer s.acks.hold(false)
	stillOpen := int32(len(s.main.consumers))
	for s.alive.Err() == nil && s.sub.abandoned.Err() == nil {
		s.giveBackWaiting()
		if s.inHand.Load() == 0 && s.intakes.Load() == stillOpen {
			break
		}
		clock.Sleep(s.alive, pollEvery)
	}
}

// close sends the acks that are due, and returns every other delivery.
func (s *session) close() {
	s.acks.flush()
	if slices.ContainsFunc(s.lanes, func(l *lane) bool { return l.delivered.Load() > 0 }) {
		clock.Sleep(s.alive, ackLinger)
	}
	s.end(nil)
	s.link.conn.CloseChannel(s.ch)
	for s.intakes.Load() > 0 {
		time.Sleep(pollEvery)
	}
	s.giveBackWaiting()
}

// returnLater has j given back by the session's goroutine.
func (s *session) returnLater(j *job) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.alive.Err() != nil {
		j.drop()
		return
	}
	s.returning = append(s.returning, j)
	s.wake()
}

func (s *session) takeReturning() []*job {
	s.mu.Lock()
	defer s.mu.Unlock()
	returning := s.returning
	s.returning = nil
	return returning
}

func (s *session) giveBack(jobs []*job) {
	for _, j := range jobs {
		s.sub.giveBack(j)
	}
}

// giveBackWaiting gives back every job that has not started.
func (s *session) giveBackWaiting() {
	for _, waiting := range []*lines{s.sub.turns, s.sub.moves, s.sub.isolation} {
		s.giveBack(waiting.withdraw(s))
	}
	s.giveBack(s.takeReturning())
	s.giveBack(s.sub.scheduler.withdraw(s))
}
