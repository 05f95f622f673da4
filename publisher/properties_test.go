package publisher_test

import (
	"encoding/json"
	"strings"
	"testing"
	"time"

	wamqp "github.com/ThreeDotsLabs/watermill-amqp/v2/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/components/delay"
	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/consumer"
	"github.com/watermilldedup/watermill-dedup/publisher"
)

const tenYears = 10 * 365 * 24 * time.Hour

func withProperties(t *testing.T, p publisher.Properties) *message.Message {
	msg := blank()
	require.NoError(t, publisher.SetProperties(msg, p))
	return msg
}

func TestPropertiesReachTheWireAndAreNoHeaders(t *testing.T) {
	const idHeader = "id" // With its own header for the ID, a marshaler sends all metadata.
	own := wamqp.DefaultMarshaler{MessageUUIDHeaderKey: idHeader, PostprocessPublishing: func(p amqp.Publishing) amqp.Publishing {
		p.Type = "overridden"
		return p
	}}
	for header, marshaler := range map[string]wamqp.Marshaler{wamqp.DefaultMessageUUIDHeaderKey: nil, idHeader: own} {
		p, topic := open(t, publisher.Config{Marshaler: marshaler})
		elsewhere := topic + "_elsewhere"
		broker().Declare(t, elsewhere, nil)
		properties := publisher.Properties{
			RoutingKey: elsewhere, Type: "order.placed", ContentType: "application/json", CorrelationID: "\x00\xff&=é",
			ReplyTo: strings.Repeat("r", 255), Priority: 255, Expiration: tenYears - time.Microsecond,
		}
		original := withProperties(t, properties)

		// An outbox may keep metadata as JSON.
		stored, err := json.Marshal(original.Copy().Metadata)
		require.NoError(t, err)
		msg := blank()
		require.NoError(t, json.Unmarshal(stored, &msg.Metadata))
		require.NoError(t, p.Publish(topic, msg, blank()))
		assert.Equal(t, properties, publisher.PropertiesOf(msg), "it can be published again")

		got := broker().Take(t, elsewhere, 1)[0]
		assert.Equal(t, amqp.Table{header: msg.UUID}, got.Headers)
		assert.Equal(t,
			[]any{"order.placed", "application/json", properties.CorrelationID, properties.ReplyTo, uint8(255), "315360000000"},
			[]any{got.Type, got.ContentType, got.CorrelationId, got.ReplyTo, got.Priority, got.Expiration})
		assert.Empty(t, broker().Take(t, topic, 1)[0].CorrelationId, "its neighbour in the call has none of them")
	}
}

func TestStoredPropertiesArePinned(t *testing.T) {
	stored := message.Metadata{"_watermill_message_uuid": "amqp-properties/1?content_type=text%2Fplain&correlation_id=%00%FF" +
		"&expiration=1m30s&priority=7&reply_to=a+b&routing_key=order.eu&type=placed"}
	properties := publisher.Properties{
		RoutingKey: "order.eu", Type: "placed", ContentType: "text/plain", CorrelationID: "\x00\xff", ReplyTo: "a b",
		Priority: 7, Expiration: 90 * time.Second,
	}
	assert.Equal(t, properties, publisher.PropertiesOf(&message.Message{Metadata: stored}))
	assert.Equal(t, stored, withProperties(t, properties).Metadata)
}

func TestOutputsThatShareMetadataKeepTheirOwnProperties(t *testing.T) {
	shared := message.Metadata{"tenant": "a"}
	first, second := &message.Message{Metadata: shared}, &message.Message{Metadata: shared}
	require.NoError(t, publisher.SetProperties(first, publisher.Properties{RoutingKey: "first"}))
	require.NoError(t, publisher.SetProperties(second, publisher.Properties{RoutingKey: "second"}))
	assert.Equal(t, "first", publisher.PropertiesOf(first).RoutingKey)
	assert.Len(t, shared, 1)
	require.NoError(t, publisher.SetProperties(first, publisher.Properties{}))
	assert.Equal(t, shared, first.Metadata)
}

func TestBadPropertiesSendNothing(t *testing.T) {
	p, queue := open(t, publisher.Config{})
	long := strings.Repeat("é", 128)
	for want, bad := range map[string]publisher.Properties{
		"routing key has 256 bytes":    {RoutingKey: long},
		"its type has 256 bytes":       {Type: long},
		"content type has 256 bytes":   {ContentType: long},
		"correlation ID has 256 bytes": {CorrelationID: long},
		"reply-to has 256 bytes":       {ReplyTo: long},
		"name a queue":                 {ReplyTo: "amq.rabbitmq.reply-to"},
		"expiration is negative":       {Expiration: -time.Nanosecond},
		"limit of ten years":           {Expiration: tenYears + time.Nanosecond},
	} {
		msg := blank()
		for _, err := range []error{publisher.SetProperties(msg, bad), p.Publish(queue, blank(), msg)} {
			require.ErrorIs(t, err, publisher.ErrInvalid, want)
			require.ErrorContains(t, err, want)
		}
	}
	for _, unreadable := range []string{"amqp-properties/2?type=a", "amqp-properties/1?priority=256", "amqp-properties/1?type=%"} {
		msg := blank()
		msg.Metadata.Set("_watermill_message_uuid", unreadable)
		require.ErrorIs(t, p.Publish(queue, msg), publisher.ErrInvalid)
	}
	require.ErrorIs(t, publisher.SetProperties(nil, publisher.Properties{}), publisher.ErrInvalid)
	require.NoError(t, p.Publish(queue, blank()))
	assert.Equal(t, 1, broker().Depth(t, queue))

	p, queue = open(t, publisher.Config{Marshaler: wamqp.DefaultMarshaler{PostprocessPublishing: func(p amqp.Publishing) amqp.Publishing {
		p.Expiration = "5s"
		return p
	}}})
	require.ErrorContains(t, p.Publish(queue, blank()), "not a number of milliseconds")
}

func TestProducerCannotSteerOutputsThroughAStockMarshaler(t *testing.T) {
	p, queue := open(t, publisher.Config{})
	headers := amqp.Table{}
	for name, value := range withProperties(t, publisher.Properties{RoutingKey: "elsewhere", Expiration: time.Millisecond}).Metadata {
		headers[name] = value
	}
	for _, marshaler := range []wamqp.Marshaler{wamqp.DefaultMarshaler{}, consumer.Marshaler{}} {
		input, err := marshaler.Unmarshal(amqp.Delivery{Headers: headers, RoutingKey: "in", Type: "in"})
		require.NoError(t, err)
		require.NoError(t, p.Publish(queue, input.Copy()))
		got := broker().Take(t, queue, 1)[0]
		assert.Empty(t, got.Expiration+got.Type)
	}
}

func TestMarshalerOnAStockPublisherAppliesProperties(t *testing.T) {
	out, err := consumer.Marshaler{}.Marshal(withProperties(t, publisher.Properties{Type: "placed"}))
	require.NoError(t, err)
	assert.Equal(t, "placed", out.Type)
	_, err = consumer.Marshaler{}.Marshal(withProperties(t, publisher.Properties{RoutingKey: "elsewhere"}))
	assert.ErrorIs(t, err, publisher.ErrInvalid)
}

func TestEveryKindOfDelayReachesTheWire(t *testing.T) {
	p, queue := open(t, publisher.Config{})
	due := time.Now().Add(24 * time.Hour).UTC()
	tomorrow := delay.Until(due)
	wrapped, err := delay.NewPublisher(p, delay.PublisherConfig{
		DefaultDelayGenerator: func(delay.DefaultDelayGeneratorParams) (delay.Delay, error) { return tomorrow, nil },
	})
	require.NoError(t, err)
	inContext := func() *message.Message {
		return message.NewMessageWithContext(delay.WithContext(t.Context(), tomorrow), "", nil)
	}
	inMetadata, inheriting := blank(), inContext()
	delay.Message(inMetadata, tomorrow)
	delay.Message(inheriting, delay.For(-time.Minute)) // It has copied the metadata of an input that was delayed.

	require.NoError(t, p.Publish(queue, inMetadata, inContext()))
	require.NoError(t, wrapped.Publish(queue, blank(), inContext(), inheriting))
	for i, got := range broker().Take(t, queue, 5) {
		assert.Equal(t, due.Format(time.RFC3339), got.Headers[delay.DelayedUntilKey], i)
		assert.NotEmpty(t, got.Headers[delay.DelayedForKey], i)
	}
}
