package rabbit

import (
	"context"
	"errors"
	"maps"
	"math"
	"regexp"
	"strconv"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
)

// maxMismatches is more than the arguments that a queue can have.
const maxMismatches = 32

// DefaultDeliveryLimit is that of a quorum queue from RabbitMQ 4.0.
const DefaultDeliveryLimit = 20

// Shape is how a queue is declared.
type Shape struct {
	Durable, AutoDelete, Exclusive bool
	Args                           amqp.Table
}

// expires returns how long the queue outlives its last consumer, or zero for no limit.
func (s Shape) expires() time.Duration {
	millis, _ := strconv.ParseInt(Text(s.Args["x-expires"]), 10, 64)
	return time.Duration(millis) * time.Millisecond
}

// DeliveryLimit returns how many returns the queue allows a message, if it counts
// them. A policy, which AMQP cannot see, may allow fewer.
func (s Shape) DeliveryLimit() int {
	limit, err := strconv.Atoi(Text(s.Args["x-delivery-limit"]))
	switch {
	case err != nil:
		return DefaultDeliveryLimit
	case limit < 0:
		return math.MaxInt32
	}
	return limit
}

// Temporary reports whether the queue is deleted once nobody consumes it.
func (s Shape) Temporary() bool { return s.AutoDelete || s.Exclusive || s.expires() > 0 }

// Declare creates the queue, or fails if it exists in another shape.
func (s Shape) Declare(ctx context.Context, conn *Conn, queue string) error {
	return conn.WithChannel(ctx, func(ch *amqp.Channel) error {
		_, err := ch.QueueDeclare(queue, s.Durable, s.AutoDelete, s.Exclusive, false, s.Args)
		return err
	})
}

// mismatch matches an argument's name and then, unless the broker has cut its reply
// short, all that follows and the argument's value and type.
var mismatch = regexp.MustCompile(`(?s)^PRECONDITION_FAILED - inequivalent arg '([^']+)' (.* but current is (?:none|'(.*)'|the value '(.*)' of type '(\w+)')$)?`)

// Learn returns how an existing queue was declared, starting from the guess s,
// and whether it could find out. AMQP has no request for that. But a declaration
// that differs is refused with the first difference, so each try corrects one.
// It needs the configure right.
func (s Shape) Learn(ctx context.Context, conn *Conn, queue string) (found Shape, known bool, err error) {
	found = s
	found.Args = amqp.Table{}
	maps.Copy(found.Args, s.Args)
	for range maxMismatches {
		err := found.Declare(ctx, conn, queue)
		exception, ok := errors.AsType[*amqp.Error](err)
		if !ok || !exception.Server || !exception.Recover {
			return found, err == nil, err
		}
		match := mismatch.FindStringSubmatch(exception.Reason)
		// A reply that quotes no value of ours is shorter, so one that was cut is tried without.
		if match == nil || match[2] == "" && found.Args[match[1]] == nil {
			break
		}
		found.correct(match[1], match[3]+match[4], match[5])
	}
	return s, false, nil
}

// correct sets one argument to a value, given as the broker prints it and its type.
func (s *Shape) correct(name, value, kind string) {
	number, notNumber := strconv.ParseInt(value, 10, 64)
	switch {
	case name == "durable":
		s.Durable = value == "true"
	case name == "auto_delete":
		s.AutoDelete = value == "true"
	case kind == "" && s.Args[name] != nil:
		delete(s.Args, name) // If the queue has another value, the next refusal gives its type.
	case kind == "bool":
		s.Args[name] = value == "true"
	case kind != "longstr" && kind != "" && notNumber == nil:
		s.Args[name] = number
	default:
		s.Args[name] = value
	}
}
