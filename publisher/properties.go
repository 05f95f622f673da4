package publisher

import (
	"fmt"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
)

// Properties is the routing key and the AMQP properties of one message. A zero
// field is left as the topic and the Marshaler have it. A text has at most 255 bytes.
type Properties struct {
	// RoutingKey replaces the key that the topic gives. Without an exchange, it is
	// a queue's name.
	RoutingKey string
	// Type is the kind of message, by which consumer.ByType chooses a handler.
	Type string
	// ContentType is the payload's media type, such as "application/json".
	ContentType string
	// CorrelationID ties a reply to its request.
	CorrelationID string
	// ReplyTo is the queue for a reply.
	ReplyTo string
	// Priority lets the message overtake others, in a queue that has priorities.
	Priority uint8
	// Expiration is how long the message may wait in its queue before the broker
	// drops it. It is rounded up to a millisecond, and is at most ten years.
	Expiration time.Duration
}

// SetProperties replaces the properties of msg. They are kept in its metadata, so
// they last through Copy, stored outputs and an outbox. They are not sent as
// headers, and a consumed message has none.
//
// It returns [ErrInvalid] for a value that the broker would not take. Publishing
// msg then fails in the same way.
func SetProperties(msg *message.Message, p Properties) error {
	if msg == nil {
		return fmt.Errorf("publisher: %w: it is nil", ErrInvalid)
	}
	rabbit.SetProperties(msg, rabbit.Properties(p))
	var out rabbit.Outgoing
	rabbit.Properties(p).ApplyTo(&out)
	if err := out.Validate(); err != nil {
		return fmt.Errorf("publisher: %w", err)
	}
	return nil
}

// PropertiesOf returns what [SetProperties] set. For the properties that a
// message arrived with, use consumer.DeliveryOf.
func PropertiesOf(msg *message.Message) Properties {
	p, _ := rabbit.PropertiesOf(msg) // Publish reports properties that cannot be read.
	return Properties(p)
}
