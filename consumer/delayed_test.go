package consumer_test

import (
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	wamqp "github.com/ThreeDotsLabs/watermill-amqp/v2/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/components/delay"
	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/consumer"
	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

func delayedBy(p amqp.Publishing, d time.Duration) amqp.Publishing {
	p.Headers[delay.DelayedUntilKey] = time.Now().Add(d).Format(time.RFC3339Nano)
	return p
}

func TestDelayedMessageFromStockWatermill(t *testing.T) {
	for name, start := range transports {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, dedup.Config{})
			var due time.Time
			handler := func(msg *message.Message) error {
				assert.False(t, time.Now().Before(due), "it is early")
				assert.Equal(t, 1, consumer.DeliveryOf(msg).Attempt)
				return r.effect(msg)
			}
			config := wamqp.NewDurableQueueConfig(broker().URL())
			config.Publish.ConfirmDelivery = true
			stock, err := wamqp.NewPublisher(config, watermill.NopLogger{})
			require.NoError(t, err)
			defer stock.Close()
			delaying, err := delay.NewPublisher(stock, delay.PublisherConfig{})
			require.NoError(t, err)

			broker().Declare(t, r.queue, testenv.Quorum())
			msg := message.NewMessage("reminder", nil)
			due = time.Now().Add(4 * time.Second)
			msg.SetContext(delay.WithContext(t.Context(), delay.Until(due)))
			require.NoError(t, delaying.Publish(r.queue, msg))
			noRetries := consumer.Config{RetryDelays: []time.Duration{}}
			require.NoError(t, start(r, noRetries, handler)())
			status, err := r.Inspect(t.Context(), r.queue, "reminder")
			require.NoError(t, err)
			assert.Equal(t, dedup.Absent, status.State, "it was claimed early")
			start(r, noRetries, handler)
			r.ledger.AwaitKeys(t, 1)
			assert.Zero(t, r.Events.Count(dedup.Failed, dedup.Retried, dedup.DeadLettered))
		})
	}
}

func TestDelayedMessageJoinsItsKeyWhenDue(t *testing.T) {
	for name, queue := range map[string]consumer.Queue{"Ordered": {Ordered: true}, "OrderBy": partitioned(0), "Partitions": partitioned(2)} {
		t.Run(name, func(t *testing.T) {
			r, seen := newRig(t, dedup.Config{}), &sequences{}
			broker().DeleteAtEnd(t, r.queue, 2)
			slowRuns, finish := make(chan struct{}), make(chan struct{})
			r.startQueue(consumer.Config{}, queue, func(msg *message.Message) error {
				if msg.UUID == "0/2" {
					close(slowRuns)
					<-finish
				}
				return seen.effect(msg)
			})
			r.send(delayedBy(event("0", 0), 24*time.Hour), delayedBy(event("0", 1), time.Second), event("0", 2))
			<-slowRuns
			time.Sleep(3 * time.Second)
			close(finish)
			assert.Equal(t, []int{2, 1}, seen.await(t, 2)["0"])
			assert.Equal(t, 1, broker().Depth(t, r.queue+".dedup.wait.6h0m0s"))
		})
	}
}

func TestUnreadableDelayIsParked(t *testing.T) {
	r := newRig(t, dedup.Config{})
	r.start(consumer.Config{}, r.effect)
	r.send(amqp.Publishing{MessageId: "1", Headers: amqp.Table{delay.DelayedUntilKey: "tomorrow"}})
	assert.Contains(t, broker().Take(t, r.queue+".dead", 1)[0].Headers["x-dedup-reason"], `is "tomorrow", which is not a time`)
	assert.Zero(t, r.ledger.Keys())
}
