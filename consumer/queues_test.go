package consumer_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	wamqp "github.com/ThreeDotsLabs/watermill-amqp/v2/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/consumer"
	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

// queues returns the broker's queues whose names start with the rig's.
func (r *rig) queues() (names []string) {
	for name := range strings.Lines(broker().Ctl("list_queues", "name", "--no-table-headers")) {
		name = strings.TrimSpace(name)
		if name == r.queue || strings.HasPrefix(name, r.queue+".") {
			names = append(names, name)
		}
	}
	return names
}

func TestPolicyWithExpiresDeletesNoQueueOfOurs(t *testing.T) {
	r := newRig(t, dedup.Config{})
	broker().Ctl("set_policy", r.queue, "^"+r.queue, `{"expires":30000}`, "--apply-to", "queues")
	stop := r.start(consumer.Config{RetryDelays: []time.Duration{50 * time.Second}}, func(msg *message.Message) error {
		if msg.UUID != "0" {
			return dedup.Permanent(errBoom)
		}
		if r.tries.Add(msg.UUID) == 1 {
			return errBoom
		}
		return r.effect(msg)
	})
	sent, before := time.Now(), r.queues()
	r.send(testenv.Orders(4, 1)...)
	time.Sleep(45 * time.Second)
	require.ElementsMatch(t, before, r.queues())
	r.ledger.AwaitKeys(t, 1)
	assert.GreaterOrEqual(t, time.Since(sent), 50*time.Second)
	require.NoError(t, stop())
	assert.Equal(t, 3, broker().Depth(t, r.queue+".dead"))
}

func TestBusyAndBlockedQueuesAreRenewedToo(t *testing.T) {
	r := newRig(t, dedup.Config{})
	broker().Ctl("set_policy", r.queue, "^"+r.queue, `{"expires":30000}`, "--apply-to", "queues")
	broker().Ctl("set_policy", r.queue+"full", "^"+r.queue+`\.dead`, `{"expires":30000,"max-length":1,"overflow":"reject-publish"}`, "--apply-to", "queues", "--priority", "1")
	until := time.Now().Add(45 * time.Second)
	r.start(consumer.Config{}, func(msg *message.Message) error {
		switch {
		case len(msg.UUID) == 1:
			return dedup.Permanent(errBoom)
		case time.Now().Before(until):
			return dedup.Defer(errBoom, time.Second+rand.N(time.Second))
		}
		return r.effect(msg)
	})
	before := r.queues()
	r.send(testenv.Orders(110, 1)...)
	r.ledger.AwaitKeys(t, 100)
	assert.ElementsMatch(t, before, r.queues())
}

func TestPolicyWithAShortTTLRunsNothingEarly(t *testing.T) {
	r := newRig(t, dedup.Config{})
	broker().Ctl("set_policy", r.queue, "^"+r.queue+`\.dedup\.wait`, `{"message-ttl":200}`, "--apply-to", "queues")
	times := make(chan time.Time, 2)
	r.start(consumer.Config{RetryDelays: []time.Duration{3 * time.Second}}, func(*message.Message) error {
		times <- time.Now()
		return errBoom
	})
	r.send(testenv.Orders(1, 1)...)
	first := <-times
	assert.GreaterOrEqual(t, (<-times).Sub(first), 3*time.Second)
}

func TestVanishedQueueThatSomeoneElseBoundIsNotReplaced(t *testing.T) {
	r := newRig(t, dedup.Config{})
	owner, link := broker().Channel(t), testenv.StartProxy(t, broker().Addr)
	declareAndBind := func() {
		_, err := owner.QueueDeclare(r.queue, true, true, false, false, nil)
		require.NoError(t, err)
		require.NoError(t, owner.QueueBind(r.queue, r.queue, "amq.direct", false, nil))
	}
	declareAndBind()
	r.start(consumer.Config{URL: testenv.AMQPURL(link.Addr)}, r.effect)
	link.Down.Store(true)
	link.Cut()
	time.Sleep(time.Second)
	link.Down.Store(false)
	time.Sleep(3 * time.Second)
	require.NotContains(t, r.queues(), r.queue)
	assert.Contains(t, r.Log.String(), "give it Bindings")

	declareAndBind()
	require.NoError(t, owner.Publish("amq.direct", r.queue, false, false, testenv.Orders(1, 1)[0]))
	r.ledger.AwaitKeys(t, 1)
}

func TestStreamIsRefused(t *testing.T) {
	r := newRig(t, dedup.Config{})
	broker().Declare(t, r.queue, amqp.Table{"x-queue-type": "stream"})
	broker().Ctl("add_user", r.queue, "p")
	broker().Ctl("set_permissions", r.queue, `\.`, ".*", ".*") // It may not declare the stream again.
	for _, url := range []string{broker().URL(), fmt.Sprintf("amqp://%s:p@%s", r.queue, broker().Addr)} {
		c := r.consumer(consumer.Config{URL: url})
		c.Handle(r.queue, r.effect)
		ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
		require.ErrorContains(t, c.Run(ctx), "it is a stream")
		cancel()
	}
}

func TestTemporaryQueueLeavesNoHelpersBehind(t *testing.T) {
	for name, parks := range map[string]bool{"with nothing parked": false, "but what is parked": true} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, dedup.Config{})
			stock := wamqp.NewDurableQueueConfig("")
			stock.Queue.AutoDelete = true
			stop := r.start(consumer.Config{Topology: &stock, RetryDelays: quickly}, func(msg *message.Message) error {
				if r.tries.Add(msg.UUID) == 1 || parks {
					return errBoom
				}
				return r.effect(msg)
			})
			assert.Regexp(t, r.queue+`\.dedup\.due\s.*x-expires`, broker().Ctl("list_queues", "name", "arguments"), "for a process that is killed")
			r.send(testenv.Orders(1, 1)...)
			r.Events.Await(t, 1, dedup.Handled, dedup.DeadLettered)
			require.NoError(t, stop())
			assert.Equal(t, map[bool][]string{true: {r.queue + ".dead"}}[parks], r.queues())
		})
	}
}

func TestStandbyRunsNoRetries(t *testing.T) {
	for _, kind := range []string{"classic", "quorum"} {
		t.Run(kind, func(t *testing.T) {
			r := newRig(t, dedup.Config{})
			broker().Declare(t, r.queue, amqp.Table{"x-queue-type": kind, "x-single-active-consumer": true})
			var replicas testenv.Ledger
			start := func(name string) (stop func() error) {
				return r.start(consumer.Config{}, func(msg *message.Message) error {
					replicas.Add(name)
					if strings.HasSuffix(msg.UUID, "0") && r.tries.Add(msg.UUID) == 1 {
						return errBoom
					}
					return r.effect(msg)
				})
			}
			stopActive, stopStandby := start("active"), start("standby")
			orders := testenv.Orders(501, 1)
			r.send(orders[:500]...)
			r.ledger.AwaitKeys(t, 500)
			assert.Equal(t, map[string]int{"active": 550}, replicas.Counts())

			// The successor runs a retry that was left, although its queue stays idle.
			r.send(orders[500])
			r.Events.Await(t, 51, dedup.Retried)
			require.NoError(t, stopActive())
			r.finish(stopStandby, 501, 501)
		})
	}
}

// Sizes on both sides of what can be retried, and of what can be parked with a history.
func TestLargeHeadersCloseNoConnection(t *testing.T) {
	r := newRig(t, dedup.Config{})
	b := testenv.StartRabbitMQWith(t, "frame_max = 8192\n")
	r.start(consumer.Config{URL: b.URL(), RetryDelays: quickly, IgnoreOutages: true}, func(*message.Message) error {
		return fmt.Errorf("%w%s", errBoom, strings.Repeat("!", 1000))
	})
	var sent []amqp.Publishing
	for size := 5000; size <= 8100; size += 100 {
		sent = append(sent, amqp.Publishing{MessageId: fmt.Sprint(size), Headers: amqp.Table{"filler": strings.Repeat("f", size)}})
	}
	b.Publish(t, r.queue, sent...)
	for _, dead := range b.Take(t, r.queue+".dead", len(sent)) {
		assert.Equal(t, dead.MessageId, fmt.Sprint(len(dead.Headers["filler"].(string))))
		if dead.MessageId <= "7000" {
			assert.Equal(t, "3", dead.Headers["x-dedup-attempts"])
		}
	}
	assert.NotContains(t, r.Log.String(), "not connected")
}

func TestRedeliveryWithNoRoomForAHistoryRunsAsItIs(t *testing.T) {
	r := newRig(t, dedup.Config{})
	broker().Declare(t, r.queue, nil)
	r.send(amqp.Publishing{MessageId: "a", Headers: amqp.Table{"filler": strings.Repeat("f", 128<<10-100)}})
	d, _, err := broker().Channel(t).Get(r.queue, false)
	require.NoError(t, err)
	require.NoError(t, d.Nack(false, true))
	r.finish(r.start(consumer.Config{}, r.effect), 1, 1)
}
