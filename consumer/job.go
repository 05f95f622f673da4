package consumer

import (
	"strconv"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/watermilldedup/watermill-dedup/dedup"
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
	identity dedup.ID  // as that run's Guard or inbox named it, if it reached one

	unreadable      error  // why its delay or its key cannot be read
	key             string // what it is ordered by; empty for nothing
	turn, isolation place
	move            *policy.Decision // what is done when its turn to be copied comes
	afterEnd        func()           // may be nil
}

func (s *subscription) newJob(l *lane, delivery amqp.Delivery) *job {
	j := &job{lane: l, delivery: delivery, size: len(delivery.Body) + 1}
	j.history, j.unreadable = s.restore(&j.delivery, l.queue.name)
	if j.unreadable == nil {
		j.key, j.unreadable = s.keyOf(j)
	}
	s.jobs.Add(1)
	l.session.inHand.Add(1)
	return j
}

// restore makes a delivery from queue look as its producer sent it, and returns its history.
func (s *subscription) restore(d *amqp.Delivery, queue string) (history rabbit.History, err error) {
	if queue != s.name() {
		return s.Restore(d), nil
	}
	// Here a history would be the producer's, and mean nothing.
	rabbit.RestoreReplayed(d)
	history.Due, err = delayedUntil(d)
	return history, err
}

func delayedUntil(d *amqp.Delivery) (time.Time, error) {
	return policy.DelayedUntil(func(name string) string { return rabbit.Text(d.Headers[name]) }, time.Now)
}

// id returns the message's ID, cut short for a log.
func (j *job) id() string {
	id := rabbit.IDOf(&j.delivery)
	return id[:min(len(id), rabbit.MaxName)]
}

func (j *job) ack() {
	acks := &j.lane.session.acks
	acks.finish(j.delivery.DeliveryTag)
	// The next suspect waits for the ack. And should the next ordered message crash the
	// process again, this one must not share the blame.
	if j.lane.source == policy.FromSuspect || j.lane.inPlace && j.delivery.Redelivered {
		acks.flush()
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
	j.isolation.leave(j)
	j.turn.leave(j)
	if j.afterEnd != nil {
		j.afterEnd()
	}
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
