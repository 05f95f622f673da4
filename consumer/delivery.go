package consumer

import (
	"context"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
)

// Delivery is what the broker knows of a message, beside its headers and body.
// All but Attempt are the same on every retry.
type Delivery struct {
	// Queue is the queue that is being consumed.
	Queue string
	// Exchange and RoutingKey are the route by which the message first came.
	Exchange, RoutingKey string
	// Attempt counts from 1. A deferral does not raise it.
	Attempt int

	// The message's AMQP properties.
	Type, CorrelationID, ReplyTo string
	ContentType, ContentEncoding string
	MessageID, AppID, UserID     string
	Expiration                   string
	Priority                     uint8
	Timestamp                    time.Time
}

type deliveryKey struct{}

// DeliveryOf returns the delivery of a message from a [Consumer] or a
// [Subscriber], and the zero Delivery for any other.
func DeliveryOf(msg *message.Message) Delivery {
	if d, ok := msg.Context().Value(deliveryKey{}).(*Delivery); ok {
		return *d
	}
	return Delivery{}
}

// SetDelivery makes [DeliveryOf] return d for msg. It is for tests of handlers.
func SetDelivery(msg *message.Message, d Delivery) {
	msg.SetContext(context.WithValue(msg.Context(), deliveryKey{}, &d))
}
