package consumer

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"regexp"
	"strconv"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
)

// maxMismatches is more than the arguments that a queue can have.
const maxMismatches = 32

// defaultDeliveryLimit is that of a quorum queue from RabbitMQ 4.0.
const defaultDeliveryLimit = 20

var errStream = errors.New("it is a stream, where an ack removes nothing and a new consumer skips what came before; use a classic or quorum queue")

// declaration is how a queue is declared.
type declaration struct {
	name                           string
	durable, autoDelete, exclusive bool
	args                           amqp.Table
}

func (d declaration) singleActive() bool { return d.args["x-single-active-consumer"] == true }

// expires returns how long the queue outlives its last consumer, or zero for no limit.
func (d declaration) expires() time.Duration {
	millis, _ := strconv.ParseInt(rabbit.Text(d.args["x-expires"]), 10, 64)
	return time.Duration(millis) * time.Millisecond
}

// deliveryLimit returns how many returns the queue allows a message, if it counts
// them. A policy, which AMQP cannot see, may allow fewer.
func (d declaration) deliveryLimit() int {
	limit, err := strconv.Atoi(rabbit.Text(d.args["x-delivery-limit"]))
	switch {
	case err != nil:
		return defaultDeliveryLimit
	case limit < 0:
		return math.MaxInt32
	}
	return limit
}

// temporary reports whether the queue is deleted once nobody consumes it.
func (d declaration) temporary() bool { return d.autoDelete || d.exclusive || d.expires() > 0 }

func (d declaration) find(ctx context.Context, conn *rabbit.Conn) (exists bool, err error) {
	err = conn.WithChannel(ctx, func(ch *amqp.Channel) error {
		_, err := ch.QueueDeclarePassive(d.name, true, false, false, false, nil)
		return err
	})
	if rabbit.HasCode(err, amqp.NotFound) {
		return false, nil
	}
	return err == nil, err
}

func (d declaration) create(ctx context.Context, conn *rabbit.Conn) error {
	return conn.WithChannel(ctx, func(ch *amqp.Channel) error {
		_, err := ch.QueueDeclare(d.name, d.durable, d.autoDelete, d.exclusive, false, d.args)
		return err
	})
}

// ensure creates the queue only if it cannot find it, as declaring one that
// exists with other arguments is an error.
func (d declaration) ensure(ctx context.Context, conn *rabbit.Conn) error {
	exists, err := d.find(ctx, conn)
	if err == nil && !exists {
		err = d.create(ctx, conn)
	}
	if rabbit.HasCode(err, amqp.AccessRefused) {
		return fmt.Errorf("declare queue %q: it is missing, so import the consumer's Definitions or give its user the right: %w", d.name, err)
	}
	if err != nil {
		return fmt.Errorf("declare queue %q: %w", d.name, err)
	}
	return nil
}

// mismatch matches an argument's name and then, unless the broker has cut its reply
// short, all that follows and the argument's value and type.
var mismatch = regexp.MustCompile(`(?s)^PRECONDITION_FAILED - inequivalent arg '([^']+)' (.* but current is (?:none|'(.*)'|the value '(.*)' of type '(\w+)')$)?`)

// learn returns how an existing queue was declared, starting from the guess d,
// and whether it could find out. AMQP has no request for that. But a declaration
// that differs is refused with the first difference, so each try corrects one.
// It needs the configure right.
func (d declaration) learn(ctx context.Context, conn *rabbit.Conn) (found declaration, known bool, err error) {
	found = d
	found.args = amqp.Table{}
	maps.Copy(found.args, d.args)
	for range maxMismatches {
		err := found.create(ctx, conn)
		exception, ok := errors.AsType[*amqp.Error](err)
		if !ok || !exception.Server || !exception.Recover {
			return found, err == nil, err
		}
		match := mismatch.FindStringSubmatch(exception.Reason)
		// A reply that quotes no value of ours is shorter, so one that was cut is tried without.
		if match == nil || match[2] == "" && found.args[match[1]] == nil {
			break
		}
		found.correct(match[1], match[3]+match[4], match[5])
	}
	return d, false, nil
}

// correct sets one argument to a value, given as the broker prints it and its type.
func (d *declaration) correct(name, value, kind string) {
	number, notNumber := strconv.ParseInt(value, 10, 64)
	switch {
	case name == "durable":
		d.durable = value == "true"
	case name == "auto_delete":
		d.autoDelete = value == "true"
	case kind == "" && d.args[name] != nil:
		delete(d.args, name) // If the queue has another value, the next refusal gives its type.
	case kind == "bool":
		d.args[name] = value == "true"
	case kind != "longstr" && kind != "" && notNumber == nil:
		d.args[name] = number
	default:
		d.args[name] = value
	}
}

// refuseStream returns errStream for a stream, which alone accepts an offset to
// consume from. That needs no configure right, and takes no message.
func refuseStream(ctx context.Context, conn *rabbit.Conn, queue string) error {
	err := conn.WithChannel(ctx, func(ch *amqp.Channel) error {
		if err := ch.Qos(1, 0, false); err != nil {
			return err
		}
		_, err := ch.Consume(queue, "", false, false, false, false, amqp.Table{"x-stream-offset": "next"})
		return err
	})
	switch {
	case err == nil:
		return errStream
	case rabbit.HasCode(err, amqp.PreconditionFailed, amqp.AccessRefused):
		return nil // Consuming will report a missing right.
	}
	return err
}
