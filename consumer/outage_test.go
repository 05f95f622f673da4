package consumer_test

import (
	"strconv"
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

var fourRetries = []time.Duration{200 * time.Millisecond, 200 * time.Millisecond, 200 * time.Millisecond, 200 * time.Millisecond}

func TestOutageOfADependencyParksNothing(t *testing.T) {
	r := newRig(t, dedup.Config{})
	var up atomic.Bool
	var failures atomic.Int64
	handler := func(msg *message.Message) error {
		if up.Load() {
			return r.effect(msg)
		}
		failures.Add(1)
		return errBoom
	}
	stop := r.start(consumer.Config{RetryDelays: fourRetries}, handler)
	r.send(testenv.Orders(5000, 1)...)
	time.Sleep(8 * time.Second)
	require.Zero(t, r.Events.Count(dedup.DeadLettered))
	assert.Less(t, failures.Load(), int64(1200))

	require.NoError(t, stop()) // A deploy does not end it.
	stop = r.start(consumer.Config{RetryDelays: fourRetries}, handler)
	time.Sleep(4 * time.Second)
	require.Zero(t, r.Events.Count(dedup.DeadLettered))
	up.Store(true)
	r.finish(stop, 5000, 5000)
}

func TestRunOfBadMessagesIsParkedOnceAHealthyOneSucceeds(t *testing.T) {
	r := newRig(t, dedup.Config{})
	r.start(consumer.Config{RetryDelays: fourRetries}, func(msg *message.Message) error {
		if n, _ := strconv.Atoi(msg.UUID); n < 500 {
			return errBoom
		}
		return r.effect(msg)
	})
	orders := testenv.Orders(501, 1)
	r.send(orders[:500]...)
	time.Sleep(3 * time.Second)
	require.Zero(t, r.Events.Count(dedup.DeadLettered), "so far it looks like an outage")

	sent := time.Now()
	r.send(orders[500])
	r.ledger.AwaitKeys(t, 1)
	assert.Less(t, time.Since(sent), 30*time.Second)
	for _, dead := range broker().Take(t, r.queue+".dead", 500) {
		assert.Equal(t, "5", dead.Headers["x-dedup-attempts"])
	}
}

func TestWhatIsNoOutageIsParkedAsUsual(t *testing.T) {
	for name, test := range map[string]struct {
		config   consumer.Config
		messages int
		err      error
	}{
		"a few on a quiet queue": {consumer.Config{RetryDelays: quickly}, 10, errBoom},
		"permanent errors":       {consumer.Config{}, 100, dedup.Permanent(errBoom)},
		"no retries":             {consumer.Config{RetryDelays: []time.Duration{}}, 100, errBoom},
		"switched off":           {consumer.Config{RetryDelays: quickly, IgnoreOutages: true}, 100, errBoom},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, dedup.Config{})
			r.start(test.config, func(*message.Message) error { return test.err })
			r.send(testenv.Orders(test.messages, 1)...)
			r.Events.Await(t, test.messages, dedup.DeadLettered)
			assert.Zero(t, r.Events.Count(dedup.Deferred))
		})
	}
}

func TestDuplicatesDoNotEndAnOutage(t *testing.T) {
	r := newRig(t, dedup.Config{})
	r.start(consumer.Config{RetryDelays: fourRetries}, func(msg *message.Message) error {
		if msg.UUID == "0" {
			return nil
		}
		return errBoom
	})
	orders := testenv.Orders(100, 1)
	r.send(orders[0])
	r.Events.Await(t, 1, dedup.Handled)
	r.send(orders[1:]...)
	for range 20 {
		time.Sleep(150 * time.Millisecond)
		r.send(orders[0])
	}
	assert.Zero(t, r.Events.Count(dedup.DeadLettered))
}

func TestOutageIsSeenInMessagesThatDifferOnlyInAHeader(t *testing.T) {
	r := newRig(t, dedup.Config{})
	r.start(consumer.Config{RetryDelays: fourRetries, Dedup: dedup.MiddlewareConfig{Key: dedup.KeyFromHeader("id")}}, func(*message.Message) error { return errBoom })
	tasks := make([]amqp.Publishing, 100)
	for i := range tasks {
		tasks[i].Headers = amqp.Table{"id": int32(i)}
	}
	r.send(tasks...)
	r.Events.Await(t, 300, dedup.Deferred, dedup.DeadLettered)
	assert.Zero(t, r.Events.Count(dedup.DeadLettered))
}
