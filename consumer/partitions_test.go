package consumer_test

import (
	"fmt"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/consumer"
	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

func partitioned(n int) consumer.Queue { return consumer.Queue{OrderBy: byAccount, Partitions: n} }

func (r *rig) partitions(n int) (names []string) {
	for i := range n {
		names = append(names, fmt.Sprint(r.queue, ".dedup.part.", i))
	}
	return names
}

func TestPartitionsAreSharedEvenly(t *testing.T) {
	r := newRig(t, dedup.Config{})
	const n = 6
	broker().DeleteAtEnd(t, r.queue, n)
	var handledBy [n]atomic.Int32
	start := func(replica int32) func() error {
		return r.startQueue(consumer.Config{}, partitioned(n), func(msg *message.Message) error {
			handledBy[msg.Payload[0]].Store(replica)
			return r.effect(msg)
		})
	}
	// Probes go straight to the partitions, so that each shows who has it.
	probes := 0
	awaitShares := func(want ...int) {
		testenv.Await(t, time.Minute, "even shares", func() error {
			for i, partition := range r.partitions(n) {
				probes++
				broker().Publish(t, partition, amqp.Publishing{MessageId: fmt.Sprint(probes), Body: []byte{byte(i)}})
			}
			r.ledger.AwaitKeys(t, probes)
			shares := make([]int, 4)
			for i := range handledBy {
				shares[handledBy[i].Load()]++
			}
			slices.Sort(shares)
			if !slices.Equal(shares, want) {
				return fmt.Errorf("they are %v", shares)
			}
			return nil
		})
	}
	stopFirst := start(0)
	start(1)
	start(2)
	awaitShares(0, 2, 2, 2)
	start(3)
	awaitShares(1, 1, 2, 2)
	require.NoError(t, stopFirst())
	awaitShares(0, 2, 2, 2)
}

// At each step the old replica leaves a backlog in its partitions, and newer messages
// wait in the queue.
func TestChangingPartitionsKeepsOrder(t *testing.T) {
	r, seen := newRig(t, dedup.Config{}), &sequences{}
	const accounts, each = 12, 10
	layouts := []int{0, 2, 5, 5, 3, 0, 3}
	broker().DeleteAtEnd(t, r.queue, 2, 3, 5)
	var allowed atomic.Int32
	handler := func(msg *message.Message) error {
		if seen.count() >= int(allowed.Load()) {
			return dedup.Defer(errBoom, 20*time.Millisecond)
		}
		time.Sleep(2 * time.Millisecond)
		return seen.effect(msg)
	}
	stop := func() error { return nil }
	for step, n := range layouts {
		next := r.startQueue(consumer.Config{}, partitioned(n), handler)
		require.NoError(t, stop())
		stop = next
		r.send(events(accounts, step*each, (step+1)*each)...)
		allowed.Store(int32(step*accounts*each + accounts))
		seen.await(t, int(allowed.Load()))
	}
	allowed.Add(accounts * each)
	seen.awaitInOrder(t, accounts, len(layouts)*each)
	require.NoError(t, stop())
	assert.Zero(t, broker().Depth(t, append(r.partitions(5), r.queue, r.queue+".dead")...))
}

func TestPartitionedMessageIsAsItWasSentAndIsNotStranded(t *testing.T) {
	r := newRig(t, dedup.Config{})
	broker().DeleteAtEnd(t, r.queue, 1)
	stop := r.startQueue(consumer.Config{}, partitioned(1), func(*message.Message) error { return dedup.Defer(errBoom, time.Minute) })
	sent := event("0", 0)
	sent.Priority, sent.Expiration, sent.Type = 7, "60000", "paid"
	r.send(sent)
	r.Events.Await(t, 1, dedup.Deferred)
	require.NoError(t, stop())

	// Two releases read these, so they must never change.
	assert.JSONEq(t, `{"version":1,"partitions":1}`, string(broker().Take(t, r.queue+".dedup.layout", 1)[0].Body))
	ch := broker().Channel(t)
	copies, err := ch.Consume(r.partitions(1)[0], "", false, false, false, false, nil)
	require.NoError(t, err)
	copied := <-copies
	require.NoError(t, ch.Close())
	delete(copied.Headers, "x-delivery-count")
	delete(copied.Headers, "x-acquired-count")
	assert.Zero(t, copied.Priority, "it would overtake others")
	assert.Equal(t, amqp.Table{
		"account": "0", "x-dedup-attempts": "0", "x-dedup-routing-key": r.queue, "x-dedup-priority": "7", "x-dedup-expiration": "60000",
	}, copied.Headers)

	r.finish(r.start(consumer.Config{}, func(msg *message.Message) error {
		assert.Equal(t, message.Metadata{"account": "0"}, msg.Metadata)
		assert.Equal(t, consumer.Delivery{
			Queue: r.queue, RoutingKey: r.queue, Attempt: 1, Type: "paid", MessageID: "0/0", Expiration: "60000", Priority: 7,
		}, consumer.DeliveryOf(msg))
		return r.effect(msg)
	}), 1, 1)
}

func TestPartitionsChangeInARollingDeploy(t *testing.T) {
	r, seen := newRig(t, dedup.Config{}), &sequences{}
	const accounts = 10
	broker().DeleteAtEnd(t, r.queue, 3, 5)
	sent := 0
	var running []func() error
	for _, n := range []int{0, 0, 0, 3, 3, 3, 5, 5, 5, 3, 3, 3} {
		running = append(running, r.startQueue(consumer.Config{}, partitioned(n), seen.effect))
		r.send(events(accounts, sent, sent+3)...)
		if len(running) > 3 {
			require.NoError(t, running[0]())
			running = running[1:]
		}
		time.Sleep(500 * time.Millisecond) // The replicas share the partitions again.
		r.send(events(accounts, sent+3, sent+4)...)
		sent += 4
		seen.awaitInOrder(t, accounts, sent)
	}
}

// The extra consumer is as one that a quorum queue still counts after its node has died.
func TestPartitionThatStaysFreeIsTakenBeyondOnesShare(t *testing.T) {
	r, seen := newRig(t, dedup.Config{}), &sequences{}
	broker().DeleteAtEnd(t, r.queue, 4)
	broker().Declare(t, r.queue+".dedup.share.4", testenv.Quorum())
	_, err := broker().Channel(t).Consume(r.queue+".dedup.share.4", "", true, false, false, false, nil)
	require.NoError(t, err)
	r.startQueue(consumer.Config{}, partitioned(4), seen.effect)
	r.send(events(16, 0, 3)...)
	seen.awaitInOrder(t, 16, 3)
}

func TestFullPartitionLosesNothing(t *testing.T) {
	r := newRig(t, dedup.Config{})
	broker().DeleteAtEnd(t, r.queue, 1)
	const limit, sent = 3, 20
	broker().Declare(t, r.queue, amqp.Table{"x-queue-type": "quorum", "x-delivery-limit": limit})
	broker().Declare(t, r.partitions(1)[0], amqp.Table{
		"x-queue-type": "quorum", "x-single-active-consumer": true, "x-delivery-limit": 1000, "x-max-length": 2, "x-overflow": "reject-publish",
	})
	var works atomic.Bool
	handler := func(msg *message.Message) error {
		if !works.Load() {
			return dedup.Defer(errBoom, 200*time.Millisecond)
		}
		return r.effect(msg)
	}
	r.send(events(1, 0, sent)...)
	for range limit + 2 {
		stop := r.startQueue(consumer.Config{Prefetch: 4}, partitioned(1), handler)
		time.Sleep(500 * time.Millisecond)
		require.NoError(t, stop())
	}
	works.Store(true)
	r.startQueue(consumer.Config{Prefetch: 4}, partitioned(1), handler)
	testenv.AwaitCount(t, "messages handled or parked", sent, func() int { return r.ledger.Keys() + broker().Depth(t, r.queue+".dead") })
}
