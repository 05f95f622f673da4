package consumer_test

import (
	"maps"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/consumer"
	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/publisher"
)

func openPublisher(t *testing.T, exchange string) *publisher.Publisher {
	p, err := publisher.New(publisher.Config{URL: broker().URL(), Exchange: exchange})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, p.Close()) })
	return p
}

// startRouter runs handler on a guarded router, which publishes its outputs to topic.
func (r *rig) startRouter(config consumer.Config, p message.Publisher, topic string, handler message.HandlerFunc) {
	config.URL, config.Logger = broker().URL(), r.Log.Logger()
	subscriber, err := consumer.NewSubscriber(config)
	require.NoError(r.t, err)
	router := testenv.NewRouter(r.t)
	router.AddMiddleware(r.Middleware)
	router.AddHandler("outputs", r.queue, subscriber, topic, p, handler)
	testenv.Start(r.t, router)
}

func TestOutputsRefusedByOneQueueAreSentOncePerAttempt(t *testing.T) {
	r := newRig(t, dedup.Config{})
	healthy, full := r.queue+"_healthy", r.queue+"_full"
	broker().Declare(t, healthy, nil)
	broker().Declare(t, full, amqp.Table{"x-max-length": 1, "x-overflow": "reject-publish"})
	for _, queue := range []string{healthy, full} {
		broker().DeleteAtEnd(t, queue)
		require.NoError(t, broker().Channel(t).QueueBind(queue, r.queue, "amq.direct", false, nil))
	}
	broker().Publish(t, full, amqp.Publishing{})
	r.startRouter(consumer.Config{RetryDelays: quickly[:1]}, openPublisher(t, "amq.direct"), "unbound", func(msg *message.Message) ([]*message.Message, error) {
		r.ledger.Add(msg.UUID)
		output := message.NewMessage("", nil)
		return []*message.Message{output}, publisher.SetProperties(output, publisher.Properties{RoutingKey: r.queue, Type: "receipt"})
	})

	r.send(amqp.Publishing{MessageId: "order"})
	parked := broker().Take(t, r.queue+".dead", 1)[0]
	assert.Equal(t, 2, broker().Depth(t, healthy), "one for the first attempt, and one for the retry")

	broker().Take(t, full, 1)
	r.send(rabbit.FreshCopy(&parked, r.queue).Publishing)
	late := broker().Take(t, full, 1)[0]
	assert.Equal(t, "receipt", late.Type, "a stored output keeps its properties")
	for _, copied := range broker().Take(t, healthy, 3) {
		assert.Equal(t, late.MessageId, copied.MessageId)
	}
	assert.Equal(t, 1, r.ledger.Count("order"))
}

// everyHeader is a marshaler that, unlike Watermill's, makes metadata of every header.
type everyHeader struct{ consumer.Marshaler }

func (everyHeader) Unmarshal(d amqp.Delivery) (*message.Message, error) {
	msg := message.NewMessage(d.MessageId, d.Body)
	for name, value := range d.Headers {
		msg.Metadata.Set(name, rabbit.Text(value))
	}
	return msg, nil
}

func TestOutputInheritsNoRouteFromItsInput(t *testing.T) {
	r := newRig(t, dedup.Config{})
	outputs, elsewhere := r.queue+"_outputs", r.queue+"_elsewhere"
	for _, queue := range []string{outputs, elsewhere} {
		broker().Declare(t, queue, nil)
		broker().DeleteAtEnd(t, queue)
	}
	p := openPublisher(t, "")
	r.startRouter(consumer.Config{Marshaler: everyHeader{}}, p, outputs, func(msg *message.Message) ([]*message.Message, error) {
		output := message.NewMessageWithContext(msg.Context(), "", nil)
		output.Metadata = maps.Clone(msg.Metadata)
		return []*message.Message{output}, nil
	})

	routed := message.NewMessage("routed", nil)
	require.NoError(t, publisher.SetProperties(routed, publisher.Properties{RoutingKey: r.queue, Type: "in", Expiration: time.Hour}))
	require.NoError(t, p.Publish("unused", routed))

	steering, headers := message.NewMessage("", nil), amqp.Table{}
	require.NoError(t, publisher.SetProperties(steering, publisher.Properties{RoutingKey: elsewhere, Type: "in"}))
	for name, value := range steering.Metadata {
		headers[name] = value
	}
	r.send(amqp.Publishing{MessageId: "steering", Headers: headers})

	r.Events.Await(t, 2, dedup.Handled)
	for _, output := range broker().Take(t, outputs, 2) {
		assert.Empty(t, output.Type+output.Expiration)
	}
	assert.Zero(t, broker().Depth(t, elsewhere))
}

func TestExpirationDropsNeitherARetryNorAParkedMessage(t *testing.T) {
	r := newRig(t, dedup.Config{})
	const expiration = time.Second
	var runs atomic.Int32
	r.start(consumer.Config{RetryDelays: []time.Duration{5 * time.Second}}, func(msg *message.Message) error {
		runs.Add(1)
		delivery := consumer.DeliveryOf(msg)
		assert.Equal(t, "1000", delivery.Expiration)
		assert.EqualValues(t, 9, delivery.Priority)
		return errBoom
	})
	msg := message.NewMessage("urgent", nil)
	require.NoError(t, publisher.SetProperties(msg, publisher.Properties{Expiration: expiration, Priority: 9}))
	require.NoError(t, openPublisher(t, "").Publish(r.queue, msg))

	r.Events.Await(t, 1, dedup.DeadLettered)
	assert.EqualValues(t, 2, runs.Load())
	assert.Empty(t, broker().Take(t, r.queue+".dead", 1)[0].Expiration)
}
