package consumer

import (
	"math/rand/v2"
	"time"
)

// standby is what a session behind a single active consumer last decided about
// the retries.
type standby struct {
	takesCopies bool
	until       time.Time
}

// takesCopies reports whether the session should consume the due and the suspect queue.
//
// Behind a single active consumer, those belong to the active replica. AMQP does
// not say which that is, but only it gets deliveries. One that has had none steps
// in only while no other takes the copies, as on a queue that has been idle
// since a deploy.
func (s *session) takesCopies() (bool, error) {
	if s.due == nil || s.sub.elects || !s.sub.main.singleActive() || s.main.open() && s.main.consumers[0].active.Load() {
		return true, nil
	}
	if time.Now().Before(s.standby.until) {
		return s.standby.takesCopies, nil
	}
	due, err := s.inspect(s.due.queue.name)
	if err != nil {
		return false, err
	}
	suspects, err := s.inspect(s.suspects.queue.name)
	others := due.Consumers - len(s.due.consumers)
	s.standby = standby{
		takesCopies: others <= 0 && due.Messages+suspects.Messages > 0,
		// Replicas that stepped in together must not keep stepping out together.
		until: time.Now().Add(250*time.Millisecond + rand.N(500*time.Millisecond)),
	}
	return s.standby.takesCopies, err
}
