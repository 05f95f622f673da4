package rabbit

import (
	"errors"
	"fmt"
	"strconv"
	"strings"

	amqp "github.com/rabbitmq/amqp091-go"
)

// MaxName is the most bytes in an AMQP name, such as a queue's or a message's ID.
const MaxName = 255

// maxExpiration is the longest that RabbitMQ takes, in milliseconds: ten years.
const maxExpiration = 10 * 365 * 24 * 60 * 60 * 1000

// directReplyTo is the pseudo-queue of direct reply-to. In a request, the broker
// extends it with a dot and the caller's address.
const directReplyTo = "amq.rabbitmq.reply-to"

// ErrInvalid means that a message breaks a limit of the protocol.
var ErrInvalid = errors.New("the message cannot be sent")

// Outgoing is a message and its destination.
type Outgoing struct {
	amqp.Publishing
	Exchange, Key string
	// Optional means that it is no error if no queue takes the message.
	Optional bool
	// Spare is how many bytes must stay free in the frame that holds the properties,
	// for headers that are added later.
	Spare int
	// SpareForHistory keeps [HistoryRoom] free as well, or a quarter of the frame if
	// that is less, so that ordinary messages still fit the smallest frames.
	SpareForHistory bool
	// Sent is set by [Sender.Send] once the message is confirmed and routed.
	Sent bool
}

// Validate refuses, with [ErrInvalid], what no connection could carry. Whether
// the message fits a given connection is for [Outgoing.Fit] to say.
func (o *Outgoing) Validate() error {
	for _, field := range [...]struct{ name, value string }{
		{"exchange", o.Exchange}, {"routing key", o.Key}, {"ID", o.MessageId}, {"correlation ID", o.CorrelationId},
		{"content type", o.ContentType}, {"content encoding", o.ContentEncoding}, {"reply-to", o.ReplyTo},
		{"expiration", o.Expiration}, {"type", o.Type}, {"user ID", o.UserId}, {"app ID", o.AppId},
	} {
		if len(field.value) > MaxName {
			return fmt.Errorf("%w: its %s has %d bytes, and the limit is %d", ErrInvalid, field.name, len(field.value), MaxName)
		}
	}
	if err := validateExpiration(o.Expiration); err != nil {
		return err
	}
	if o.ReplyTo == directReplyTo {
		return fmt.Errorf("%w: its reply-to is %s, which only the channel that consumes the reply may send; name a queue", ErrInvalid, directReplyTo)
	}
	_, err := sizeOf(o.Headers)
	if err == nil {
		err = o.Headers.Validate()
	}
	if err != nil {
		return fmt.Errorf("%w: %w", ErrInvalid, err)
	}
	return nil
}

// validateExpiration refuses what the broker would close the shared channel over.
func validateExpiration(text string) error {
	if text == "" {
		return nil
	}
	millis, err := strconv.ParseInt(text, 10, 64)
	switch {
	case err != nil:
		return fmt.Errorf("%w: its expiration is %.40q, which is not a number of milliseconds", ErrInvalid, text)
	case millis < 0:
		return fmt.Errorf("%w: its expiration is negative", ErrInvalid)
	case millis > maxExpiration:
		return fmt.Errorf("%w: its expiration is over the limit of ten years", ErrInvalid)
	}
	return nil
}

// mandatory reports whether the broker is asked to return the message if no queue
// takes it. Up to RabbitMQ 4.1 it would return every direct reply, delivered or not.
func (o *Outgoing) mandatory() bool {
	directReply := o.Exchange == "" && strings.HasPrefix(o.Key, directReplyTo+".")
	return !o.Optional && !directReply
}

// mayFanOut reports whether the message could reach several queues. AMQP does not
// show an exchange's bindings, so only the default exchange is known to have one.
func (o *Outgoing) mayFanOut() bool {
	return o.Exchange != "" || o.Headers["CC"] != nil || o.Headers["BCC"] != nil
}

// Fit returns [ErrInvalid] unless the properties, and the spare bytes, fit a frame
// of frameSize bytes. Unlike a body, they cannot be split, and a frame that is too
// large closes the whole connection.
func (o *Outgoing) Fit(frameSize int) error {
	size, err := o.headerFrameSize()
	if err != nil {
		return fmt.Errorf("%w: %w", ErrInvalid, err)
	}
	spare := max(o.Spare, 0)
	if o.SpareForHistory {
		spare += min(HistoryRoom, frameSize/4)
	}
	if size > frameSize-spare {
		return fmt.Errorf("%w: its headers have %d bytes, and the limit is %d: frame_max is %d, of which %d must stay free",
			ErrInvalid, size, max(frameSize-spare, 0), frameSize, spare)
	}
	return nil
}

// headerFrameSize returns the size on the wire of the frame with the properties.
// It is exact, so that a message which arrived can always be copied as it is.
func (o *Outgoing) headerFrameSize() (int, error) {
	const (
		envelope      = 8  // A frame has a type, a channel, a length and an end mark.
		contentHeader = 14 // The properties follow a class, a weight, the body's size and flags.
	)
	size := envelope + contentHeader
	for _, text := range [...]string{
		o.MessageId, o.CorrelationId, o.ContentType, o.ContentEncoding, o.ReplyTo, o.Expiration, o.Type, o.UserId, o.AppId,
	} {
		if text != "" {
			size += 1 + len(text)
		}
	}
	if o.DeliveryMode > 0 {
		size++
	}
	if o.Priority > 0 {
		size++
	}
	if !o.Timestamp.IsZero() {
		size += 8
	}
	if len(o.Headers) == 0 {
		return size, nil
	}
	headers, err := sizeOf(o.Headers)
	// Unlike a nested table, the outermost has no byte for its type.
	return size + headers - 1, err
}

// DeathRoom is the most that the broker adds to a message which is sent to queue
// through the default exchange, expires there into a quorum queue, and is
// delivered from that any number of times.
func DeathRoom(queue string) int {
	// The name is in x-death as the queue and as the routing key, and again in
	// x-first-death-queue and x-last-death-queue. The rest of those headers, and the
	// delivery counts, take under 400 bytes; the margin is for later brokers.
	return 4*len(queue) + 512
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
	case int, int32, uint32, float32:
	case amqp.Decimal:
		return 6, nil
	default:
		return 9, nil
	}
	return size, nil
}
