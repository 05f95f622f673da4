package consumer_test

import (
	"math"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	wamqp "github.com/ThreeDotsLabs/watermill-amqp/v2/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/consumer"
	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/publisher"
)

func newPublisher(t *testing.T, config publisher.Config) *publisher.Publisher {
	config.URL = broker().URL()
	p, err := publisher.New(config)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, p.Close()) })
	return p
}

func TestMessagesPassBothWaysWithStockWatermill(t *testing.T) {
	r := newRig(t, dedup.Config{})
	stock := wamqp.NewDurablePubSubConfig(broker().URL(), wamqp.GenerateQueueNameTopicName)
	want := message.NewMessage("a", []byte("body"))
	want.Metadata.Set("k", "v")

	stop := r.start(consumer.Config{Topology: &stock}, func(msg *message.Message) error {
		assert.True(t, want.Equals(msg))
		return r.effect(msg)
	})
	theirPublisher, err := wamqp.NewPublisher(stock, watermill.NopLogger{})
	require.NoError(t, err)
	defer theirPublisher.Close()
	require.NoError(t, theirPublisher.Publish(r.queue, want, want))
	r.finish(stop, 1, 2)

	theirSubscriber, err := wamqp.NewSubscriber(stock, watermill.NopLogger{})
	require.NoError(t, err)
	defer theirSubscriber.Close()
	messages, err := theirSubscriber.Subscribe(t.Context(), r.queue)
	require.NoError(t, err)
	require.NoError(t, newPublisher(t, publisher.Config{Topology: &stock}).Publish(r.queue, want))
	got := <-messages
	assert.True(t, want.Equals(got))
	got.Ack()
}

// failingOnce fails the first publish of each message.
type failingOnce struct {
	message.Publisher
	tries *testenv.Ledger
}

func (p failingOnce) Publish(topic string, messages ...*message.Message) error {
	if p.tries.Add(string(messages[0].Payload)) == 1 {
		return errBoom
	}
	return p.Publisher.Publish(topic, messages...)
}

// With the stock subscriber, each nack also puts an integer header on the
// message, which only our marshaler reads.
func TestOutputsWhosePublishFailsOnce(t *testing.T) {
	for _, name := range []string{"stock subscriber", "our subscriber"} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, dedup.Config{})
			broker().Declare(t, r.queue, testenv.Quorum())
			broker().Declare(t, r.queue+"_out", nil)
			var subscriber message.Subscriber
			var err error
			if name == "stock subscriber" {
				config := wamqp.NewDurableQueueConfig(broker().URL())
				config.Queue.Arguments, config.Marshaler = testenv.Quorum(), consumer.Marshaler{}
				subscriber, err = wamqp.NewSubscriber(config, watermill.NopLogger{})
			} else {
				subscriber, err = consumer.NewSubscriber(consumer.Config{URL: broker().URL(), RetryDelays: quickly, Logger: r.Log.Logger()})
			}
			require.NoError(t, err)
			defer subscriber.Close()

			router := testenv.NewRouter(t)
			router.AddMiddleware(r.Middleware)
			router.AddHandler("charge", r.queue, subscriber, r.queue+"_out", failingOnce{newPublisher(t, publisher.Config{}), &r.tries},
				func(msg *message.Message) ([]*message.Message, error) {
					return []*message.Message{message.NewMessage("", []byte(msg.UUID))}, r.effect(msg)
				})
			stop := testenv.Start(t, router)
			r.send(testenv.Orders(50, 2)...)
			r.Events.Await(t, 50, dedup.Duplicate)

			var outputs testenv.Ledger
			for _, output := range broker().Take(t, r.queue+"_out", 50) {
				outputs.Add(string(output.Body))
			}
			require.NoError(t, stop())
			assert.Equal(t, r.ledger.Counts(), outputs.Counts())
			assert.Equal(t, 50, outputs.Keys())
			assert.Zero(t, broker().Depth(t, r.queue+"_out"))
		})
	}
}

func TestMarshalerTakesEveryHeaderType(t *testing.T) {
	msg, err := consumer.Marshaler{}.Unmarshal(amqp.Delivery{MessageId: "ignored", Headers: amqp.Table{
		"_watermill_message_uuid": []byte("id"),
		"nil":                     nil, "bool": true, "byte": byte(1), "i8": int8(-2), "i16": int16(3), "u16": uint16(4), "i32": int32(5), "u32": uint32(6),
		"i64": int64(math.MaxInt64), "f32": float32(1.5), "f64": 0.1, "bytes": []byte("b"), "decimal": amqp.Decimal{Scale: 2, Value: -1234},
		"time": time.Unix(0, 0), "array": []any{"a", int32(1), math.NaN(), []byte("b")}, "table": amqp.Table{"t": time.Unix(0, 0)},
	}})
	require.NoError(t, err)
	assert.Equal(t, "id", msg.UUID)
	assert.Equal(t, message.Metadata{
		"nil": "", "bool": "true", "byte": "1", "i8": "-2", "i16": "3", "u16": "4", "i32": "5", "u32": "6",
		"i64": "9223372036854775807", "f32": "1.5", "f64": "0.1", "bytes": "b", "decimal": "-12.34",
		"time": "1970-01-01T00:00:00Z", "array": `["a",1,"NaN","b"]`, "table": `{"t":"1970-01-01T00:00:00Z"}`,
	}, msg.Metadata)
}
