package consumer_test

import (
	"strings"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/consumer"
	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

func TestHandlerThatNeverReturnsIsParked(t *testing.T) {
	for _, cut := range []bool{false, true} {
		t.Run(map[bool]string{false: "in hand", true: "after its connection was lost"}[cut], func(t *testing.T) {
			r := newRig(t, dedup.Config{Lease: 6 * time.Second, MaxRun: 2 * time.Second})
			link, release := testenv.StartProxy(t, broker().Addr), make(chan struct{})
			stop := r.start(consumer.Config{URL: testenv.AMQPURL(link.Addr), Concurrency: 1}, func(msg *message.Message) error {
				r.tries.Add(msg.UUID)
				if msg.UUID == "0" {
					<-release
				}
				return r.effect(msg)
			})
			r.send(testenv.Orders(3, 1)...)
			r.tries.AwaitKeys(t, 1)
			if cut {
				link.Cut()
			}
			r.Events.Await(t, 1, dedup.DeadLettered)
			assert.Contains(t, broker().Take(t, r.queue+".dead", 1)[0].Headers["x-dedup-reason"], "MaxRun")
			r.ledger.AwaitKeys(t, 2) // Its slot is free again.

			close(release)
			r.Events.Await(t, 3, dedup.Handled)
			r.send(testenv.Orders(1, 1)...)
			r.finish(stop, 3, 4)
			assert.Equal(t, 1, r.tries.Count("0"))
		})
	}
}

func TestFailureAfterTheConsumerTimeoutSpendsAnAttempt(t *testing.T) {
	r := newRig(t, dedup.Config{})
	b := testenv.StartRabbitMQWith(t, "consumer_timeout = 1000\n")
	b.Ctl("eval", "application:set_env(rabbit, channel_tick_interval, 200).")
	r.start(consumer.Config{URL: b.URL(), RetryDelays: quickly[:1]}, func(msg *message.Message) error {
		reconnects := func() int { return strings.Count(r.Log.String(), "connected to RabbitMQ again") }
		r.tries.Add(msg.UUID)
		testenv.AwaitCount(t, "the timeout", reconnects()+1, reconnects)
		return errBoom
	})
	b.Publish(t, r.queue, testenv.Orders(1, 1)...)
	dead := b.Take(t, r.queue+".dead", 1)[0]
	assert.Equal(t, "2", dead.Headers["x-dedup-attempts"])
	// A copy that is just then waiting for the key gets a run before the failure is counted.
	assert.InDelta(t, 2, r.tries.Count("0"), 1)
}

type brokenError struct{ text string }

func (e *brokenError) Error() string { return e.text }

func TestTypedNilErrorIsParkedWithItsType(t *testing.T) {
	r := newRig(t, dedup.Config{})
	var broken *brokenError
	outer := func(h message.HandlerFunc) message.HandlerFunc {
		return func(msg *message.Message) ([]*message.Message, error) {
			if msg.UUID == "1" {
				return nil, broken
			}
			return h(msg)
		}
	}
	stop := r.start(consumer.Config{RetryDelays: quickly, OuterMiddleware: []message.HandlerMiddleware{outer}}, func(*message.Message) error { return broken })
	r.send(testenv.Orders(2, 1)...)
	for _, dead := range broker().Take(t, r.queue+".dead", 2) {
		assert.Contains(t, dead.Headers["x-dedup-reason"], "brokenError")
	}
	require.NoError(t, stop())
}
