package consumer

import (
	"cmp"
	"context"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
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
//
// As on the way through a broker, what publisher.SetProperties set leaves the
// metadata, and fills the fields that d leaves empty.
func SetDelivery(msg *message.Message, d Delivery) {
	if rabbit.HasProperties(msg) {
		// Every consumed message passes here, whichever marshaler decoded it, so an
		// output that copies its metadata inherits no route.
		sent, _ := rabbit.PropertiesOf(msg)
		rabbit.SetProperties(msg, rabbit.Properties{})
		d.fillFrom(sent)
	}
	msg.SetContext(context.WithValue(msg.Context(), deliveryKey{}, &d))
}

func (d *Delivery) fillFrom(sent rabbit.Properties) {
	d.RoutingKey = cmp.Or(d.RoutingKey, sent.RoutingKey)
	d.Type = cmp.Or(d.Type, sent.Type)
	d.ContentType = cmp.Or(d.ContentType, sent.ContentType)
	d.CorrelationID = cmp.Or(d.CorrelationID, sent.CorrelationID)
	d.ReplyTo = cmp.Or(d.ReplyTo, sent.ReplyTo)
	d.Priority = cmp.Or(d.Priority, sent.Priority)
	d.Expiration = cmp.Or(d.Expiration, sent.ExpirationText())
}
