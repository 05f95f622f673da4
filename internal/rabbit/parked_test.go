package rabbit_test

import (
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"

	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
)

// These headers are in users' dead queues, and must stay readable.
func TestGoldenPutBack(t *testing.T) {
	q := rabbit.Queues("orders")
	assert.Equal(t, "orders.dedup.lock", q.Lock())
	golden := amqp.Table{"own": "1", "x-dedup-stamp": "1798858800000000001-00000abc", "x-dedup-seen-by": "reader"}
	stored := amqp.Delivery{Headers: golden}

	parked := q.ReadParked(stored)
	assert.Equal(t, rabbit.Parked{
		Message: amqp.Delivery{Headers: amqp.Table{"own": "1"}}, Stamp: rabbit.Stamp{Nanos: 1798858800000000001, Nonce: 0xabc}, SeenBy: "reader",
	}, parked)
	out, stamp := q.PutBack(&stored, "reader", 4096)
	assert.Equal(t, golden, out.Headers)
	assert.Equal(t, parked.Stamp, stamp)
	assert.Equal(t, amqp.Table{"own": "1"}, rabbit.FreshCopy(&stored, "orders").Headers)
}

func TestReplayWithNoKnownRouteKeepsItsProperties(t *testing.T) {
	out := rabbit.FreshCopy(&amqp.Delivery{RoutingKey: "q.dead", UserId: "till", Expiration: "5", Headers: amqp.Table{"CC": []any{"audit"}}}, "q")
	replayed := amqp.Delivery{RoutingKey: "q", Headers: out.Headers}
	rabbit.RestoreReplayed(&replayed)
	assert.Equal(t, amqp.Delivery{RoutingKey: "q", UserId: "till", Expiration: "5", Headers: amqp.Table{"CC": []any{"audit"}}}, replayed)
}
