package rabbit

import (
	"math"
	"regexp"
	"strings"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
)

const (
	// MaxPartitions is the most partitions that a queue can have.
	MaxPartitions = 64
	// minHelperLife is the least that a temporary queue's helpers outlive a process
	// that was killed.
	minHelperLife = 10 * time.Minute
	// orderedDeliveryLimit is high because every hand-over returns all that is in hand.
	orderedDeliveryLimit = 1000
)

// Arguments returns those that the queue itself gets, if it is left to us.
func (q Queues) Arguments(ordered bool) amqp.Table {
	args := quorum(q.Dead())
	if ordered {
		args["x-single-active-consumer"] = true
		args["x-delivery-limit"] = int32(orderedDeliveryLimit)
	}
	return args
}

// quorum returns the arguments of a quorum queue whose dead letters reach target
// at least once.
func quorum(target string) amqp.Table {
	return amqp.Table{
		"x-queue-type": "quorum", "x-dead-letter-exchange": "", "x-dead-letter-routing-key": target,
		"x-dead-letter-strategy": "at-least-once", "x-overflow": "reject-publish",
	}
}

// IsHelper reports whether name is that of one of q's helpers.
func (q Queues) IsHelper(name string) bool {
	return name == q.Dead() || strings.HasPrefix(name, q.own())
}

// HelperPattern returns a regular expression, without anchors, for the names of q's helpers.
func (q Queues) HelperPattern() string {
	return regexp.QuoteMeta(q.Dead()) + "|" + regexp.QuoteMeta(q.own()) + ".*"
}

// DelayOf returns the delay of one of q's wait queues, or zero for any other name.
func (q Queues) DelayOf(name string) time.Duration {
	delay, err := time.ParseDuration(strings.TrimPrefix(name, q.own()+"wait."))
	if err != nil || name != q.Delay(delay) {
		return 0
	}
	return delay
}

// Helper returns the shape of the helper called name, given that of the queue itself.
func (q Queues) Helper(name string, main Shape) Shape {
	var args amqp.Table
	switch delay := q.DelayOf(name); {
	case name == q.Dead():
		// A parked message has nowhere further to go, so it must never hit a
		// delivery limit. RabbitMQ 3 has no value for "none".
		return Shape{Durable: true, Args: amqp.Table{"x-queue-type": "quorum", "x-delivery-limit": int32(math.MaxInt32)}}
	case delay > 0:
		args = quorum(q.Due())
		args["x-message-ttl"] = int32(delay.Milliseconds())
	case name == q.Due(), name == q.Suspect():
		args = quorum(q.Dead())
	case q.IsPartition(name):
		args = q.Arguments(true)
	case name == q.Active(), name == q.Sorting():
		args = amqp.Table{"x-queue-type": "quorum", "x-single-active-consumer": true, "x-delivery-limit": int32(math.MaxInt32)}
	default: // What the layout and the counting queues hold must never be parked as a message.
		args = amqp.Table{"x-queue-type": "quorum"}
	}
	if main.Temporary() {
		args["x-expires"] = max(main.expires(), minHelperLife).Milliseconds()
	}
	return Shape{Durable: true, Args: args}
}
