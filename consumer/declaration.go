package consumer

import (
	"context"
	"errors"
	"fmt"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
)

const defaultDeliveryLimit = rabbit.DefaultDeliveryLimit

var errStream = errors.New("it is a stream, where an ack removes nothing and a new consumer skips what came before; use a classic or quorum queue")

// declaration is a queue, and how it is declared.
type declaration struct {
	name string
	rabbit.Shape
}

func (d declaration) singleActive() bool { return d.Args["x-single-active-consumer"] == true }

func (d declaration) deliveryLimit() int { return d.DeliveryLimit() }

func (d declaration) temporary() bool { return d.Temporary() }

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

// ensure creates the queue only if it cannot find it, as declaring one that
// exists with other arguments is an error.
func (d declaration) ensure(ctx context.Context, conn *rabbit.Conn) error {
	exists, err := d.find(ctx, conn)
	if err == nil && !exists {
		err = d.Declare(ctx, conn, d.name)
	}
	if rabbit.HasCode(err, amqp.AccessRefused) {
		return fmt.Errorf("declare queue %q: it is missing, so import the consumer's Definitions or give its user the right: %w", d.name, err)
	}
	if err != nil {
		return fmt.Errorf("declare queue %q: %w", d.name, err)
	}
	return nil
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
