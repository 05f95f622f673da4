package consumer

import (
	"errors"
	"math/rand/v2"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
)

const (
	// A replica looks at the others this often, and up to twice as long apart, so
	// that two which collide do not keep colliding.
	roundEvery = 200 * time.Millisecond
	// maxRivalRounds is longer than a replica that lost an election stays in it.
	maxRivalRounds = 5
	// warnAfterRounds is about ten seconds.
	warnAfterRounds = 32
)

var errRival = errors.New("another replica is active too, as after a split of the cluster")

// replica is a link's part in the consuming of an ordered queue. One replica is
// active, and consumes the queue. If there are partitions it only sorts the messages
// into them, and every replica handles a share.
//
// Replicas tell each other things by consuming empty queues, and hear them by counting
// those consumers. So what a replica says ends with its connection, and it needs no
// publishing, which a broker that is short of memory would block.
type replica struct {
	*link
	control *amqp.Channel
	joined  map[string]*atomic.Bool // by queue; set once we have left

	main        *session // set once it is active
	rivalRounds int
	waitRounds  int
	change      *layoutChange    // set from winning until it is active
	held        map[int]*session // by partition; some may be closing
}

func newReplica(l *link) *replica {
	return &replica{link: l, joined: map[string]*atomic.Bool{}, held: map[int]*session{}}
}

// serve returns once the link has stopped and the sessions have closed.
func (r *replica) serve() (err error) {
	r.control, err = r.channel()
	if err != nil {
		return err
	}
	for first := true; r.stopping.Err() == nil; first = false {
		if err := r.round(); err != nil {
			r.end(err)
		}
		if first {
			r.reportUp()
		}
		sleep(r.stopping, roundEvery+rand.N(roundEvery))
	}

	// The others may step up now. Each queue stays ours until its session has closed.
	for _, left := range r.joined {
		left.Store(true)
	}
	r.conn.CloseChannel(r.control)
	if r.main != nil {
		<-r.main.done
	}
	for _, session := range r.held {
		<-session.done
	}
	return nil
}

func (r *replica) round() error {
	r.forgetClosed()
	elected, err := r.elect()
	if err == nil && elected && r.main == nil {
		err = r.takeOver()
	}
	if err != nil || r.sub.partitions == 0 || r.change != nil {
		return err
	}
	return r.share()
}

// elect reports whether this replica is the chosen one, and tries to be if none is.
// Of two that try at once, the later is sure to count the earlier, and steps back.
func (r *replica) elect() (elected bool, err error) {
	queue := r.sub.Active()
	consumers, err := r.consumers(queue)
	switch {
	case err != nil:
		return false, err
	case r.joined[queue] != nil:
		return true, r.checkRival(consumers > 1)
	case consumers > 0:
		return false, nil
	}
	if err := r.join(queue); err != nil {
		return false, err
	}
	consumers, err = r.consumers(queue)
	if err != nil || consumers == 1 {
		return err == nil, err
	}
	return false, r.leave(queue)
}

func (r *replica) checkRival(seen bool) error {
	r.rivalRounds++
	if !seen {
		r.rivalRounds = 0
	}
	if r.rivalRounds >= maxRivalRounds {
		return errRival
	}
	return nil
}

// takeOver starts consuming the queue once nothing that was taken from it earlier
// can be overtaken: the last consumer's messages are back, and the partitions hold
// none that were sorted in another way.
func (r *replica) takeOver() error {
	consumers, err := r.consumers(r.sub.name())
	if err != nil {
		return err
	}
	ready := false
	if consumers == 0 {
		ready, err = r.changeLayout()
	}
	if err != nil {
		return err
	}
	if !ready {
		r.waitRounds++
		if r.waitRounds == warnAfterRounds {
			r.sub.log.Warn("consumer: to keep the order, the queue is not consumed here until its other consumers have left and its old partitions are empty",
				"consumers", consumers)
		}
		return nil
	}
	r.main, err = r.start(r.sub.main)
	if err == nil {
		r.sub.log.Info("consumer: this replica is now the active one")
	}
	return err
}

func (r *replica) consumers(queue string) (int, error) {
	state, err := r.inspect(r.control, queue)
	return state.Consumers, err
}

// join makes the replica one of the consumers of an empty queue, if it is not.
func (r *replica) join(queue string) error {
	if r.joined[queue] != nil {
		return nil
	}
	return r.request(r.control, func(ch *amqp.Channel) error {
		deliveries, err := ch.Consume(queue, queue, true, false, false, false, nil)
		if err != nil {
			return err
		}
		left := &atomic.Bool{}
		r.joined[queue] = left
		r.sub.sessions.Go(func() {
			for range deliveries {
				r.sub.log.Warn("consumer: dropped a message that was sent to a queue which only counts replicas", "name", queue)
			}
			if !left.Load() {
				r.end(errCancelled)
			}
		})
		return nil
	})
}

// leave undoes join.
func (r *replica) leave(queue string) error {
	left := r.joined[queue]
	if left == nil {
		return nil
	}
	left.Store(true)
	delete(r.joined, queue)
	return r.request(r.control, func(ch *amqp.Channel) error { return ch.Cancel(queue, false) })
}
