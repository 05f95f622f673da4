package consumer

import (
	"strconv"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/watermilldedup/watermill-dedup/internal/policy"
	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
)

// maxReturnsToShed keeps shedding from adding up to a delivery limit.
const maxReturnsToShed = 2

// job is a delivery in hand. It ends with exactly one of ack, requeue and drop.
type job struct {
	lane     *lane
	delivery amqp.Delivery
	history  rabbit.History
	size     int       // the bytes that it counts for; zero once it has been shed
	looking  bool      // it is not due, and only looks at its key
	started  time.Time // its latest run
}

func (s *subscription) newJob(l *lane, delivery amqp.Delivery) *job {
	j := &job{lane: l, delivery: delivery, size: len(delivery.Body) + 1}
	if l.source == policy.FromMain { // There, a history would be the producer's, and mean nothing.
		rabbit.RestoreReplayed(&j.delivery)
	} else {
		j.history = s.Restore(&j.delivery)
	}
	s.jobs.Add(1)
	l.session.inHand.Add(1)
	return j
}

func (j *job) ack() {
	acks := &j.lane.session.acks
	acks.finish(j.delivery.DeliveryTag)
	if j.lane.source == policy.FromSuspect {
		acks.flush() // The next suspect waits for it.
	}
	j.drop()
}

func (j *job) requeue() {
	j.lane.session.acks.requeue(j.delivery.DeliveryTag)
	j.drop()
}

// drop forgets the job. Unless it has been settled, it goes back when its session ends.
func (j *job) drop() {
	session := j.lane.session
	j.free()
	j.lane.leave()
	session.inHand.Add(-1)
	session.sub.jobs.Done()
}

// shed lets go of a body for which there is no room, and has the delivery sent back.
func (j *job) shed() {
	j.free()
	j.delivery.Body = nil
	j.lane.session.returnLater(j)
}

func (j *job) free() {
	j.lane.session.sub.bytes[j.lane.source].Add(-int64(j.size))
	j.size = 0
}

func (j *job) wasShed() bool { return j.size == 0 }

func (j *job) mayShed() bool {
	returns, _ := j.brokersCount()
	return returns < maxReturnsToShed
}

// brokersCount returns how often a quorum queue has had the delivery back.
func (j *job) brokersCount() (returns int, known bool) {
	returns, err := strconv.Atoi(rabbit.Text(j.delivery.Headers[rabbit.DeliveryCount]))
	return returns, err == nil
}
