package consumertest_test

import (
	"errors"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"

	"github.com/watermilldedup/watermill-dedup/consumer"
	"github.com/watermilldedup/watermill-dedup/consumer/consumertest"
)

func charge(msg *message.Message) error {
	if string(msg.Payload) == "bad card" {
		return errors.New("declined")
	}
	return nil
}

func TestCharge(t *testing.T) {
	queue := consumer.Queue{Name: "orders", RetryDelays: []time.Duration{time.Second, time.Minute}}
	orders := consumertest.New(t, consumer.Config{}, queue, charge)

	result := orders.Deliver(message.NewMessage("order-1", []byte("bad card")))
	assert.Equal(t, consumertest.Parked, result.Outcome)
	assert.Equal(t, 2, result.Retries)

	good := message.NewMessage("order-2", []byte("good card"))
	assert.Equal(t, consumertest.Handled, orders.Deliver(good).Outcome)
	assert.Equal(t, consumertest.Skipped, orders.Deliver(good).Outcome)
}
