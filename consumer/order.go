package consumer

import (
	"fmt"
	"time"

	"github.com/watermilldedup/watermill-dedup/internal/policy"
)

// Order rests on three rules. A job starts only when the one before it with the same
// key has ended. A job ends unfinished only in a session that is stopping, where no
// other starts. And that session's messages are back at the head of their queue, in
// order, before another consumer gets any.
//
// So a successor meets a key's unfinished message first, and waits in place for as
// long as somebody has its claim.

// onlyKey is the key of every message on a queue that is Ordered.
const onlyKey = "all"

// keyOf returns what j is ordered by, or why it must be parked.
func (s *subscription) keyOf(j *job) (string, error) {
	switch {
	case !s.ordered:
		return "", nil
	case s.orderBy == nil:
		return onlyKey, nil
	}
	msg, err := s.message(j, s.config.Marshaler)
	if err != nil {
		return "", fmt.Errorf("the message cannot be decoded: %w", err)
	}
	key, err := policy.OrderKey(s.orderBy, msg)
	if key == "" && err == nil {
		s.keyless.Do(func() {
			s.log.Warn("consumer: a message has no OrderBy key, so it runs unordered; check the key's name, and the producer", "id", j.id())
		})
	}
	return key, err
}

// enqueue has a job run, or sent to its partition, when its key's turn comes.
func (s *subscription) enqueue(j *job) {
	if j.lane.session.routes {
		s.moveInOrder(j, policy.Decision{Action: policy.Route, History: j.history})
	} else {
		j.turn.join(s.turns, j.key, j)
	}
}

// moveInOrder copies a job once the last copy with its key has been confirmed. Were
// both on their way, the broker could refuse the first and take the second.
func (s *subscription) moveInOrder(j *job, decision policy.Decision) {
	j.move = &decision
	key := j.key
	if decision.Action == policy.Wait { // Its due time gives it its place.
		key = ""
	}
	j.turn.join(s.moves, key, j)
}

func (s *subscription) moveInTurn(j *job) {
	if j.move.Action == policy.Route && j.lane.session.stopped() {
		j.lane.session.returnLater(j)
	} else {
		s.move(j, *j.move, time.Now())
	}
}
