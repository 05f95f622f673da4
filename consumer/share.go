package consumer

import (
	"math/rand/v2"

	"github.com/watermilldedup/watermill-dedup/internal/policy"
)

// share moves the replica towards its share of the partitions. Only evenness rests on
// this. Order does not, as a partition has a single active consumer.
func (r *replica) share() error {
	n := r.sub.partitions
	share, err := r.countReplicas()
	if err != nil {
		return err
	}
	var kept, free []int
	for _, i := range rand.Perm(n) {
		consumers, err := r.consumers(r.sub.Partition(i))
		switch session := r.held[i]; {
		case err != nil:
			return err
		case session == nil && consumers == 0:
			free = append(free, i)
		case session == nil || session.stopping.Err() != nil:
		case consumers > 1 || len(kept) >= share.Most():
			// A second consumer took it at the same moment, or is changing the layout.
			session.stop()
		default:
			kept = append(kept, i)
		}
	}

	taken := free[:min(len(free), share.Most()-len(kept))]
	for _, i := range taken {
		if err := r.take(i); err != nil {
			return err
		}
	}
	if len(kept)+len(taken) < share.Least() {
		return r.join(r.sub.Wanting(n))
	}
	return r.leave(r.sub.Wanting(n))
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

func (r *replica) take(partition int) error {
	if r.stopping.Err() != nil {
		return nil
	}
	session, err := r.start(r.sub.partition(partition))
	if err == nil {
		r.held[partition] = session
	}
	return err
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
