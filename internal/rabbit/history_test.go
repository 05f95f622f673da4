package rabbit_test

import (
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
)

// These names and headers are in users' brokers, and must stay readable.
func TestGoldenCopy(t *testing.T) {
	q := rabbit.Queues("orders")
	assert.Equal(t, []string{"orders.dead", "orders.dedup.due", "orders.dedup.wait.2m0s", "orders.dedup.suspect"},
		[]string{q.Dead(), q.Due(), q.Delay(2 * time.Minute), q.Suspect()})

	original := amqp.Delivery{
		Exchange: "shop", RoutingKey: "order.paid", Expiration: "5000", UserId: "till",
		Headers: amqp.Table{"own": int32(1), "CC": []any{"audit"}, "x-death": []any{amqp.Table{"queue": "earlier"}}},
	}
	history := rabbit.History{Attempts: 2, Returns: 3, Crashes: 1, Reason: "boom", ParkedAt: time.Date(2027, 1, 2, 3, 4, 5, 0, time.UTC)}
	golden := amqp.Table{
		"own": int32(1), "x-death": []any{amqp.Table{"queue": "earlier"}},
		"x-dedup-attempts": "2", "x-dedup-returns": "3", "x-dedup-crashes": "1", "x-dedup-reason": "boom",
		"x-dedup-parked-at": "2027-01-02T03:04:05Z", "x-dedup-exchange": "shop", "x-dedup-routing-key": "order.paid",
		"x-dedup-expiration": "5000", "x-dedup-user-id": "till", "x-dedup-cc": []any{"audit"},
	}
	assert.Equal(t, golden, rabbit.Copy(&original, history, q.Dead()).Headers)

	stored := amqp.Delivery{RoutingKey: q.Dead(), Headers: golden}
	assert.Equal(t, history, q.Restore(&stored))
	assert.Equal(t, original, stored)
}

func TestGoldenWaitingCopy(t *testing.T) {
	history := rabbit.History{
		Attempts: 1, Pardons: 2, FailedAt: time.UnixMilli(1798859045000), Due: time.UnixMilli(1801451045001), LookEvery: 12 * time.Hour,
		LookedAt: time.UnixMilli(1798859046000),
	}
	golden := amqp.Table{
		"x-dedup-attempts": "1", "x-dedup-pardons": "2", "x-dedup-failed-at": "1798859045000",
		"x-dedup-due": "1801451045001", "x-dedup-look-every": "43200000", "x-dedup-looked-at": "1798859046000",
	}
	assert.Equal(t, golden, rabbit.Copy(&amqp.Delivery{}, history, "q.dedup.wait.6h0m0s").Headers)
	stored := amqp.Delivery{Headers: golden}
	assert.Empty(t, rabbit.FreshCopy(&stored, "q").Headers)
	assert.Equal(t, history, rabbit.Queues("q").Restore(&stored))
	assert.Empty(t, stored.Headers)
}

func FuzzRestore(f *testing.F) {
	f.Add("2", "2027-01-02T03:04:05Z", "\xffreason")
	f.Add("-1", "", "")
	f.Fuzz(func(t *testing.T, count, parkedAt, reason string) {
		d := amqp.Delivery{Headers: amqp.Table{
			"x-dedup-attempts": count, "x-dedup-returns": []byte(count), "x-dedup-parked-at": parkedAt, "x-dedup-reason": reason,
			"x-death": []any{reason, amqp.Table{"queue": reason}},
		}}
		history := rabbit.Queues("q").Restore(&d)
		require.GreaterOrEqual(t, min(history.Attempts, history.Returns), 0)
		again := amqp.Delivery{Headers: rabbit.Copy(&d, history, "q.dead").Headers}
		require.Equal(t, history.Attempts, rabbit.Queues("q").Restore(&again).Attempts)
	})
}
