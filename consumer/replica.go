package consumer

import (
	"math/rand/v2"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"golang.org/x/time/rate"
)

const (
	// A replica looks at the others this often, and up to twice as long apart, so
	// that two which collide do not keep colliding.
	roundEvery = 200 * time.Millisecond
	// othersLeaveWithin is how long an elected replica waits for the queue's other consumers
	// to go. That outlasts a replica which has yet to learn that it was deposed. It cannot
	// be for ever, as a quorum queue goes on counting the consumers of a node that has died.
	othersLeaveWithin = deposedAfter + 5*time.Second
)

// replica is a link's part in the consuming of an ordered queue. One replica is
// active, and consumes the queue. If there are partitions it only sorts the messages
// into them, and every replica handles a share.
type replica struct {
	*link
	election *election
	control  *amqp.Channel
	joined   map[string]*atomic.Bool // by queue; set once we have left

	electedAt time.Time
	waiting   rate.Sometimes // paces the log of a take-over that lasts
	change    *layoutChange  // set from then until it is active
	main      *session       // set once it is active

	held    map[int]*session // by partition; some may be closing
	sharing sharing
}

func newReplica(l *link) *replica {
	return &replica{
		link: l, joined: map[string]*atomic.Bool{}, held: map[int]*session{}, waiting: rate.Sometimes{Interval: time.Minute},
		sharing: sharing{freeRounds: make([]int, l.sub.partitions)},
	}
}

// serve returns once the link has stopped and the sessions have closed.
func (r *replica) serve() (err error) {
	r.control, err = r.channel()
	if err != nil {
		return err
	}
	r.election, err = r.enterElection()
	if err != nil {
		return err
	}
	won := r.election.won
	for first := true; r.stopping.Err() == nil; first = false {
		if err := r.round(); err != nil {
			r.end(err)
		}
		if first {
			r.reportUp()
		}
		select {
		case <-won:
			won = nil
		case <-time.After(roundEvery + rand.N(roundEvery)):
		case <-r.stopping.Done():
		}
	}

	// The others may raise their shares now. Each partition is ours until its session has closed.
	for _, left := range r.joined {
		left.Store(true)
	}
	r.conn.CloseChannel(r.control)
	if r.main != nil {
		<-r.main.done
	}
	r.election.leave()
	for _, session := range r.held {
		<-session.done
	}
	return nil
}

func (r *replica) round() error {
	r.forgetClosed()
	if r.election.elected() && r.main == nil {
		if err := r.takeOver(); err != nil {
			return err
		}
	}
	if draining := r.change != nil && len(r.change.undrained) > 0; draining || r.sub.partitions == 0 {
		return nil
	}
	return r.share()
}

// takeOver starts consuming the queue once nothing that was taken from it earlier
// can be overtaken: the last consumer's messages are back, and the partitions hold
// none that were sorted in another way.
func (r *replica) takeOver() error {
	if r.electedAt.IsZero() {
		r.electedAt = time.Now()
	}
	patient := time.Since(r.electedAt) < othersLeaveWithin
	others, err := r.consumers(r.sub.name())
	if err != nil || others > 0 && patient {
		return err
	}
	ready, err := r.changeLayout()
	if err != nil {
		return err
	}
	if !ready {
		if !patient && len(r.change.undrained) > 0 { // The copier reports a note that is refused.
			r.waiting.Do(func() {
				r.sub.log.Warn("consumer: to keep the order, new messages wait until these partitions are empty", "partitions", r.change.undrained)
			})
		}
		return nil
	}
	if others > 0 {
		r.sub.log.Warn("consumer: the queue has other consumers; unless their node has died, it keeps no order until they stop", "consumers", others)
	}
	r.main, err = r.start(r.sub.main)
	if err != nil {
		return err
	}
	r.sub.log.Info("consumer: this replica is now the active one")
	if r.main.routes {
		return r.join(r.sub.Sorting())
	}
	return nil
}

func (r *replica) consumers(queue string) (int, error) {
	state, err := r.inspect(r.control, queue)
	return state.Consumers, err
}
