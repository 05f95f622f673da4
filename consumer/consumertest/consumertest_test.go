package consumertest_test

import (
	"errors"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"

	"github.com/watermilldedup/watermill-dedup/consumer"
	"github.com/watermilldedup/watermill-dedup/consumer/consumertest"
	"github.com/watermilldedup/watermill-dedup/dedup"
)

var errBoom = errors.New("boom")

func TestEachVerdict(t *testing.T) {
	for name, test := range map[string]struct {
		errs []error // of each run; the last repeats
		want consumertest.Result
	}{
		"handled":   {[]error{nil}, consumertest.Result{Outcome: consumertest.Handled}},
		"permanent": {[]error{dedup.Permanent(errBoom)}, consumertest.Result{Outcome: consumertest.Parked, Err: dedup.Permanent(errBoom)}},
		"the default schedule": {[]error{errBoom}, consumertest.Result{
			Outcome: consumertest.Parked, Retries: 4, Waits: []time.Duration{time.Second, 5 * time.Second, 30 * time.Second, 2 * time.Minute}, Err: errBoom,
		}},
		"chosen delays": {[]error{dedup.Defer(errBoom, 24*time.Hour), dedup.RetryAfter(errBoom, time.Hour), nil}, consumertest.Result{
			Outcome: consumertest.Handled, Retries: 1, Deferrals: 1, Waits: []time.Duration{24 * time.Hour, time.Hour},
		}},
	} {
		runs, parked := 0, 0
		config := consumer.Config{OnParked: func(*message.Message, error) { parked++ }}
		q := consumertest.New(t, config, consumer.Queue{Name: "orders"}, func(*message.Message) error {
			runs++
			return test.errs[min(runs, len(test.errs))-1]
		})
		assert.Equal(t, test.want, q.Deliver(message.NewMessage("a", nil)), name)
		assert.Equal(t, test.want.Outcome == consumertest.Parked, parked == 1, name)
	}
}

func TestHandlerSeesWhatItWouldInAConsumer(t *testing.T) {
	var attempts []int
	q := consumertest.New(t, consumer.Config{}, consumer.Queue{Name: "charge", RetryDelays: []time.Duration{time.Hour}}, func(msg *message.Message) error {
		assert.Equal(t, "a24222d2-62d8-8238-a648-fc1c8630d985", dedup.StableKey(msg.Context()))
		assert.Equal(t, "order.paid", consumer.DeliveryOf(msg).RoutingKey)
		assert.Equal(t, "body", string(msg.Payload))
		clear(msg.Payload)
		attempts = append(attempts, consumer.DeliveryOf(msg).Attempt)
		panic("every time")
	})
	msg := message.NewMessage("order-1", []byte("body"))
	consumer.SetDelivery(msg, consumer.Delivery{RoutingKey: "order.paid"})
	assert.ErrorContains(t, q.Deliver(msg).Err, "every time")
	assert.Equal(t, []int{1, 2}, attempts)
	assert.ErrorIs(t, q.Deliver(message.NewMessage("", nil)).Err, dedup.ErrNoKey)
}

func TestMessageThatIsAlwaysDeferredIsLeftWaiting(t *testing.T) {
	q := consumertest.New(t, consumer.Config{}, consumer.Queue{Name: "orders"}, func(*message.Message) error { return dedup.Defer(errBoom, time.Hour) })
	result := q.Deliver(message.NewMessage("a", nil))
	assert.Equal(t, consumertest.Waiting, result.Outcome)
	assert.Equal(t, consumertest.MaxDeferrals, result.Deferrals)
}
