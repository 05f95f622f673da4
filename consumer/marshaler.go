package consumer

import (
	"fmt"

	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
)

// Marshaler is a watermill-amqp Marshaler that understands any producer. Set it
// on a stock subscriber too: the stock one ignores message_id, and fails on any
// header that is not a string, RabbitMQ's own included.
type Marshaler struct{}

// Marshal writes the ID to Watermill's header and to message_id, and metadata
// to headers. It applies what publisher.SetProperties set, but refuses a routing
// key, which a marshaler has no way to pass on.
func (Marshaler) Marshal(msg *message.Message) (amqp.Publishing, error) {
	var out rabbit.Outgoing
	if err := rabbit.MarshalWith(rabbit.Marshaler{}.Marshal, msg, &out); err != nil {
		return amqp.Publishing{}, err
	}
	if out.Key != "" {
		return amqp.Publishing{}, fmt.Errorf("%w: it has a routing key of its own, which only package publisher can use", rabbit.ErrInvalid)
	}
	return out.Publishing, nil
}

// Unmarshal reads the ID from Watermill's header, or else from message_id.
// Headers become metadata: numbers in decimal, times in RFC 3339, and tables
// and arrays as JSON.
func (Marshaler) Unmarshal(delivery amqp.Delivery) (*message.Message, error) {
	return rabbit.Marshaler{}.Unmarshal(delivery)
}
