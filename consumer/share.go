package consumer

import (
	"math/rand/v2"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/watermilldedup/watermill-dedup/internal/policy"
)

// Replicas count each other as the consumers of empty queues, and take partitions that have
// no consumer. That can mislead: a quorum queue counts the consumers of a dead node, and of two
// replicas that take a partition at once, the one that only stands by cannot tell. So a
// partition that stays free is taken even beyond one's share, and partitions are given up only
// for a while after the counts have changed. Order rests on none of this, as each partition has
// a single active consumer.
const (
	overdueRounds = 4
	rebalanceFor  = 5 * time.Second
)

// sharing is what a replica has seen in its last rounds.
type sharing struct {
	share      policy.Share
	changed    time.Time
	freeRounds []int // by partition, how long it has had no consumer
}

// share moves the replica towards its share of the partitions.
func (r *replica) share() error {
	share, err := r.countReplicas()
	if err != nil {
		return err
	}
	if share != r.sharing.share {
		r.sharing.share = share
		r.sharing.changed = time.Now()
	}
	kept, free, err := r.survey()
	if err != nil {
		return err
	}
	for len(kept) > share.Most() && time.Since(r.sharing.changed) < rebalanceFor {
		r.held[kept[0]].stop()
		kept = kept[1:]
	}

	holds := len(kept)
	mayExceed := true // Only once a round, so that the others take some too.
	for _, i := range free {
		if holds >= share.Most() {
			if !mayExceed || r.sharing.freeRounds[i] < overdueRounds {
				continue
			}
			mayExceed = false
		}
		taken, err := r.takeIfFree(i)
		if err != nil {
			return err
		}
		if taken {
			holds++
		}
	}
	if holds < share.Least() {
		return r.join(r.sub.Wanting(share.Partitions))
	}
	return r.leave(r.sub.Wanting(share.Partitions))
}

// survey returns, in random order, the partitions that are ours and those that need a consumer.
//
// While nobody sorts, the next active replica may be waiting to see the partitions empty. So
// then one that has run dry needs no consumer, and is given up.
func (r *replica) survey() (kept, free []int, err error) {
	sorters, err := r.consumers(r.sub.Sorting())
	if err != nil {
		return nil, nil, err
	}
	for _, i := range rand.Perm(r.sub.partitions) {
		state, err := r.inspect(r.control, r.sub.Partition(i))
		needed := sorters > 0 || !r.ranDry(i, state)
		freeRounds := 0
		switch session := r.held[i]; {
		case err != nil:
			return nil, nil, err
		case session == nil && state.Consumers == 0 && needed:
			free = append(free, i)
			freeRounds = r.sharing.freeRounds[i] + 1
		case session == nil || session.stopped():
		case needed:
			kept = append(kept, i)
		default:
			session.stop()
		}
		r.sharing.freeRounds[i] = freeRounds
	}
	return kept, free, nil
}

// countReplicas counts those with the same number of partitions. While a deploy
// changes that, each kind sees to it that all of its own are consumed.
func (r *replica) countReplicas() (share policy.Share, err error) {
	n := r.sub.partitions
	if err := r.join(r.sub.Sharing(n)); err != nil {
		return share, err
	}
	replicas, err := r.consumers(r.sub.Sharing(n))
	if err != nil {
		return share, err
	}
	wanting, err := r.consumers(r.sub.Wanting(n))
	if r.joined[r.sub.Wanting(n)] != nil {
		wanting--
	}
	return policy.Share{Partitions: n, Replicas: replicas, OthersWant: wanting > 0}, err
}

// ranDry reports whether a partition has no message that is ready, or in hand here.
func (r *replica) ranDry(partition int, state amqp.Queue) bool {
	session := r.held[partition]
	return state.Messages == 0 && (session == nil || session.inHand.Load() == 0)
}

// takeIfFree looks once more, as taking the partitions before this one took a while.
func (r *replica) takeIfFree(partition int) (taken bool, err error) {
	consumers, err := r.consumers(r.sub.Partition(partition))
	if err != nil || consumers > 0 || r.stopped() {
		return false, err
	}
	session, err := r.start(r.sub.partition(partition))
	if err == nil {
		r.held[partition] = session
	}
	return err == nil, err
}

func (r *replica) forgetClosed() {
	for partition, session := range r.held {
		select {
		case <-session.done:
			delete(r.held, partition)
		default:
		}
	}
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
