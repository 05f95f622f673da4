package rabbit

import (
	"errors"
	"fmt"

	amqp "github.com/rabbitmq/amqp091-go"
)

// MaxName is the most bytes in an AMQP name, such as a queue's or a message's ID.
const MaxName = 255

// maxHeaders keeps a message's properties within RabbitMQ's default frame of
// 128 KiB. A larger frame would close the whole connection.
const maxHeaders = 128<<10 - 256

// ErrInvalid means that a message breaks a limit of the protocol.
var ErrInvalid = errors.New("the message cannot be sent")

// Outgoing is a message and its destination.
type Outgoing struct {
	amqp.Publishing
	Exchange, Key string
	// Optional means that it is no error if no queue takes the message.
	Optional bool
	// Sent is set by [Sender.Send] once the message is confirmed and routed.
	Sent bool
}

// Validate refuses what the broker would answer by closing the connection.
// Headers must leave spare bytes unused.
func (o *Outgoing) Validate(spare int) error {
	size := 32
	for _, field := range [...]struct{ name, value string }{
		{"exchange", o.Exchange}, {"topic", o.Key}, {"ID", o.MessageId}, {"correlation ID", o.CorrelationId},
		{"content type", o.ContentType}, {"content encoding", o.ContentEncoding}, {"reply-to", o.ReplyTo},
		{"expiration", o.Expiration}, {"type", o.Type}, {"user ID", o.UserId}, {"app ID", o.AppId},
	} {
		if len(field.value) > MaxName {
			return fmt.Errorf("%w: its %s has %d bytes, and the limit is %d", ErrInvalid, field.name, len(field.value), MaxName)
		}
		size += 1 + len(field.value)
	}
	headers, err := sizeOf(o.Headers)
	if err == nil {
		err = o.Headers.Validate()
	}
	if err != nil {
		return fmt.Errorf("%w: %w", ErrInvalid, err)
	}
	size += headers
	if size > maxHeaders-spare {
		return fmt.Errorf("%w: its headers have %d bytes, and the limit is %d", ErrInvalid, size, maxHeaders-spare)
	}
	return nil
}

// sizeOf returns the encoded size of a header value.
func sizeOf(value any) (int, error) {
	size := 5
	switch value := value.(type) {
	case string:
		return size + len(value), nil
	case []byte:
		return size + len(value), nil
	case []any:
		for _, item := range value {
			n, err := sizeOf(item)
			if err != nil {
				return 0, err
			}
			size += n
		}
	case amqp.Table:
		for name, item := range value {
			if len(name) > MaxName {
				return 0, fmt.Errorf("a header's name has %d bytes, and the limit is %d", len(name), MaxName)
			}
			n, err := sizeOf(item)
			if err != nil {
				return 0, err
			}
			size += 1 + len(name) + n
		}
	case nil:
		return 1, nil
	case bool, int8, uint8:
		return 2, nil
	case int16, uint16:
		return 3, nil
	case int32, uint32, float32:
	case amqp.Decimal:
		return 6, nil
	default:
		return 9, nil
	}
	return size, nil
}
