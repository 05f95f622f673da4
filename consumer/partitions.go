package consumer

import (
	"context"
	"errors"
	"log/slog"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
)

// This file is the topology of an ordered queue. Beside the usual helpers it has:
//
//	<queue>.dedup.active     a token, held by the replica that consumes <queue>
//	<queue>.dedup.part.<i>   messages that the active replica has sorted by key
//	<queue>.dedup.layout     a note of how many partitions it sorts them into
//	<queue>.dedup.sorting    its consumer is that replica, while it does
//	<queue>.dedup.share.<n>  its consumers are the replicas that share n partitions
//	<queue>.dedup.want.<n>   its consumers are those that have too few

var errNotShared = errors.New("it is auto-delete or exclusive, so it would go with the replica that consumes it; Partitions need a queue that stays")

func (t *topology) partition(i int) declaration { return t.helper(t.Partition(i)) }

// orderNames returns the queues that only an ordered queue has.
func (t *topology) orderNames() (names []string) {
	if t.elects {
		names = append(names, t.Active())
	}
	if t.partitions > 0 {
		names = append(names, t.Layout(), t.Sorting(), t.Sharing(t.partitions), t.Wanting(t.partitions))
	}
	for i := range min(t.partitions, maxPartitions) {
		names = append(names, t.Partition(i))
	}
	return names
}

// declareOrder declares those queues, and finds out whether the replicas can elect one.
func (t *topology) declareOrder(ctx context.Context, conn *rabbit.Conn, log *slog.Logger) error {
	if !t.declared && (t.main.AutoDelete || t.main.Exclusive) {
		if t.partitions > 0 {
			return errNotShared
		}
		t.elects = false // The queue would be deleted at each hand-over.
	}
	for _, name := range t.orderNames() {
		err := t.ensureHelper(ctx, conn, name)
		if t.canDoWithout(err) {
			log.Warn("consumer: a helper queue is missing and may not be declared; order needs a single active consumer, or one replica", "missing", name)
			t.elects = false
		} else if err != nil {
			return err
		}
	}
	return nil
}

// canDoWithout reports whether err is the refusal of a helper that a queue with
// Ordered can be consumed without.
func (t *topology) canDoWithout(err error) bool {
	return t.ordered && !t.byKey && !t.declared && rabbit.HasCode(err, amqp.AccessRefused)
}

// countPartitions returns how many partitions the broker has, whatever is set here.
func (t *topology) countPartitions(ctx context.Context, conn *rabbit.Conn) (int, error) {
	ctx, cancel := context.WithTimeout(ctx, setUpTimeout)
	defer cancel()
	for n := range maxPartitions {
		if len(t.Partition(n)) > rabbit.MaxName {
			return n, nil
		}
		exists, err := t.partition(n).find(ctx, conn)
		if rabbit.HasCode(err, amqp.AccessRefused) {
			return n, nil
		}
		if !exists {
			return n, err
		}
	}
	return maxPartitions, nil
}
