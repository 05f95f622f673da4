package consumer_test

import (
	"context"
	"errors"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/attribute"
	sdk "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/watermilldedup/watermill-dedup/consumer"
	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/dedupotel"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/publisher"
)

// recorder keeps whole events.
type recorder struct {
	mu     sync.Mutex
	events []dedup.Event
}

func (r *recorder) observe(_ context.Context, e dedup.Event) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.events = append(r.events, e)
}

func (r *recorder) of(outcomes ...dedup.Outcome) []dedup.Event {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(r.events), func(e dedup.Event) bool { return !slices.Contains(outcomes, e.Outcome) })
}

func TestGuardAndConsumerNameAMessageAlike(t *testing.T) {
	told := &recorder{}
	r := newRig(t, dedup.Config{Namespace: "billing", Observer: told.observe})
	config := consumer.Config{RetryDelays: quickly, Dedup: dedup.MiddlewareConfig{Scope: r.queue + "-charges", Key: byAccount}}
	r.start(config, func(*message.Message) error { return errBoom })
	neverRuns := event("42", 1)
	neverRuns.Headers["_watermill_delayed_until"] = "never"
	r.send(event("42", 0), neverRuns)
	r.Events.Await(t, 2, dedup.DeadLettered)

	events := told.of(dedup.Failed, dedup.Retried, dedup.DeadLettered)
	require.Len(t, events, 7)
	for _, e := range events {
		assert.Equal(t, dedup.ID{Namespace: "billing", Scope: r.queue + "-charges", Key: "42"}, e.ID, e.Outcome)
	}
	assert.Contains(t, r.Log.String(), "namespace=billing scope="+r.queue+"-charges key=42 id=42/0")
}

func TestAgeIsReportedWhereItIsKnown(t *testing.T) {
	told := &recorder{}
	r := newRig(t, dedup.Config{Observer: told.observe})
	stop := r.start(consumer.Config{}, r.effect)
	hourAgo := time.Now().Add(-time.Hour)
	delayed := delayedBy(event("delayed", 0), -time.Second)
	delayed.Timestamp = hourAgo
	r.send(
		amqp.Publishing{MessageId: "old", Timestamp: hourAgo},
		amqp.Publishing{MessageId: "stamped", Headers: amqp.Table{"timestamp_in_ms": hourAgo.UnixMilli()}},
		amqp.Publishing{MessageId: "in milliseconds", Timestamp: time.Unix(hourAgo.UnixMilli(), 0)},
		amqp.Publishing{MessageId: "unknown"}, delayed,
	)
	p, err := publisher.New(publisher.Config{URL: broker().URL()})
	require.NoError(t, err)
	require.NoError(t, errors.Join(p.Publish(r.queue, message.NewMessage("ours", nil)), p.Close()))
	r.finish(stop, 6, 6)

	hours := map[string]time.Duration{}
	for _, e := range told.of(dedup.Delivered) {
		hours[e.Key] = e.Duration.Round(time.Hour)
	}
	assert.Equal(t, map[string]time.Duration{"old": time.Hour, "stamped": time.Hour, "delayed/0": 0, "ours": 0}, hours)
}

func TestQueueStateIsReported(t *testing.T) {
	told := &recorder{}
	r := newRig(t, dedup.Config{Observer: told.observe})
	broker().Declare(t, r.queue, nil) // A quorum queue counts a consumer until its messages are acked.
	c, finish := r.consumer(consumer.Config{Concurrency: 3}), make(chan struct{})
	c.Handle(r.queue, func(msg *message.Message) error {
		r.tries.Add(msg.UUID)
		switch msg.UUID {
		case "0":
			<-finish
		case "1":
			return dedup.Permanent(errBoom)
		}
		return dedup.Defer(errBoom, time.Hour)
	})
	stop := testenv.Start(t, c)
	r.send(testenv.Orders(4, 1)...)
	r.Events.Await(t, 3, dedup.DeadLettered, dedup.Deferred)
	r.tries.AwaitKeys(t, 4)
	require.NoError(t, c.Pause(r.queue))
	testenv.AwaitCount(t, "queues without a consumer", 1, func() int { return 1 - r.consumers(r.queue) })
	r.send(testenv.Orders(5, 1)...)

	want := &dedup.QueueState{Running: 1, Slots: 3, Paused: true, Depth: &dedup.QueueDepth{Ready: 5, Waiting: 2, Parked: 1}}
	testenv.Await(t, time.Minute, "the report", func() error {
		if reports := told.of(dedup.QueueReport); len(reports) == 0 || !assert.ObjectsAreEqual(want, reports[len(reports)-1].Queue) {
			return errors.New("it has not come")
		}
		return nil
	})
	close(finish)
	require.NoError(t, stop())
	reports := told.of(dedup.QueueReport)
	assert.Nil(t, reports[len(reports)-1].Queue)
}

func TestRetriesStayInOneTrace(t *testing.T) {
	for name, config := range map[string]consumer.Config{"copied": {}, "in place": {Ordered: true}} {
		t.Run(name, func(t *testing.T) {
			r, spans := newRig(t, dedup.Config{}), tracetest.NewSpanRecorder()
			tracing := dedupotel.New(dedupotel.Config{Provider: sdk.NewTracerProvider(sdk.WithSpanProcessor(spans))})
			config.RetryDelays, config.OuterMiddleware = quickly, []message.HandlerMiddleware{tracing.Middleware}
			r.start(config, func(*message.Message) error { return errBoom })
			const trace = "0af7651916cd43dd8448eb211c80319c"
			r.send(amqp.Publishing{MessageId: "bare"}, amqp.Publishing{MessageId: "traced", Headers: amqp.Table{"traceparent": "00-" + trace + "-b7ad6b7169203331-01"}})
			r.Events.Await(t, 2, dedup.DeadLettered)

			traces := map[string][]string{}
			for _, span := range spans.Ended() {
				assert.Equal(t, "process "+r.queue, span.Name())
				assert.Subset(t, span.Attributes(), []attribute.KeyValue{
					attribute.String("messaging.system", "rabbitmq"), attribute.String("messaging.destination.name", r.queue),
					attribute.String("messaging.operation.name", "process"), attribute.String("messaging.operation.type", "process"),
					attribute.String("error.type", "*errors.errorString"),
				})
				attributes := attribute.NewSet(span.Attributes()...)
				id, _ := attributes.Value("messaging.message.id")
				traces[id.AsString()] = append(traces[id.AsString()], span.SpanContext().TraceID().String())
			}
			assert.Equal(t, []string{trace, trace, trace}, traces["traced"])
			assert.Equal(t, slices.Repeat(traces["bare"][:1], 3), traces["bare"])
		})
	}
}
