package consumer

import (
	"time"
)

// ackLinger is for a busy quorum queue, whose last acks wait in the channel and
// would be dropped if it closed at once.
const ackLinger = 50 * time.Millisecond

// windDown gives back what has not started, and waits for the rest.
func (s *session) windDown() {
	// Cancelling a single active consumer hands over at once. An ordered one keeps
	// its place until its message is finished, and takes no other meanwhile.
	ordered := s.sub.config.Ordered
	if ordered {
		s.acks.hold(true)
	} else {
		s.closeLanes()
	}
	for s.alive.Err() == nil && s.sub.abandoned.Err() == nil {
		s.giveBackWaiting()
		if s.inHand.Load() == 0 && (ordered || s.intakes.Load() == 0) {
			break
		}
		sleep(s.alive, pollEvery)
	}
	// While the ack of a finished message is held, no other can be on its way, so
	// cancelling is safe and spares the next one a return. Otherwise the channel is
	// just closed, which returns a message before it hands over.
	if ordered && s.due == nil && s.acks.waiting() {
		s.closeLanes()
	}
	s.acks.hold(false)
}

func (s *session) closeLanes() {
	for _, l := range s.lanes() {
		if s.alive.Err() != nil {
			return
		}
		if err := l.close(); err != nil {
			s.end(err)
		}
	}
}

// close sends the acks that are due, and returns every other delivery.
func (s *session) close() {
	s.acks.flush()
	if s.main.delivered.Load() > 0 || s.due != nil && s.due.delivered.Load() > 0 {
		sleep(s.alive, ackLinger)
	}
	s.end(nil)
	s.conn.Shut(func() { _ = s.ch.Close() })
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
	s.giveBack(s.takeReturning())
	s.giveBack(s.sub.scheduler.withdraw(s))
}
