package consumer

import (
	"context"
	"strconv"
	"time"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/handoff"
	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
	"github.com/watermilldedup/watermill-dedup/internal/stableid"
)

// maxReturnsInOrder is how often an ordered message may come back unacked. It
// is well below a quorum queue's default delivery limit of 20.
const maxReturnsInOrder = 10

// maxHeldInOrder is the most that an ordered message may wait for its retries.
const maxHeldInOrder = 20 * time.Minute

// handleInOrder keeps a job until it is handled or parked, or goes back to the
// head of its queue.
func (s *subscription) handleInOrder(j *job) {
	if j.delivery.Redelivered && s.returnsOf(j) >= maxReturnsInOrder {
		s.park(j, errCrashes)
		return
	}
	verdict := make(chan *handoff.Failure, 1)
	for {
		s.try(j, func(_ *job, failure *handoff.Failure) { verdict <- failure })
		failure := errStopped
		select {
		case failure = <-verdict:
		case <-s.abandoned:
		}
		if failure == nil {
			j.ack()
			return
		}
		if failure == errStopped {
			return
		}
		delay, outcome := s.next(j, failure)
		if outcome == dedup.DeadLettered {
			s.park(j, failure.Err)
			return
		}
		s.report(j, outcome, delay, failure.Err)
		if !sleep(delay, s.stop, j.session.ctx.Done()) {
			return
		}
	}
}

// returnsOf counts a redelivery. Copying it would break the order, so the count
// is a quorum queue's own or, for a classic queue, a row of marks in the store.
func (s *subscription) returnsOf(j *job) int {
	if count, err := strconv.Atoi(rabbit.Text(j.delivery.Headers[rabbit.DeliveryCount])); err == nil || s.config.Guard == nil {
		return count
	}
	identity := stableid.UUID(s.name(), rabbit.IDOf(&j.delivery), string(j.delivery.Body))
	for n := 1; n < maxReturnsInOrder; n++ {
		mark := dedup.Call{Scope: "consumer-returns", Key: identity + "-" + strconv.Itoa(n), Retention: 24 * time.Hour, Wait: dedup.NoWait}
		result, _ := s.config.Guard.Do(s.handlers, mark, func(context.Context) ([]byte, error) { return nil, nil })
		if !result.Replayed {
			return n
		}
	}
	return maxReturnsInOrder
}
