package dedupotel_test

import (
	"errors"
	"fmt"
	"testing"
	"unicode/utf8"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/attribute"
	sdk "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/dedupotel"
	"github.com/watermilldedup/watermill-dedup/dedup/memstore"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

func TestOutcomeIsOnASpanInThePublishersTrace(t *testing.T) {
	spans := tracetest.NewSpanRecorder()
	provider := sdk.NewTracerProvider(sdk.WithSpanProcessor(spans))
	tracing := dedupotel.New(dedupotel.Config{Provider: provider})
	guard := testenv.NewGuard(t, memstore.New(memstore.Config{}), dedup.Config{Observer: dedupotel.Observe})
	bus, router := gochannel.NewGoChannel(gochannel.Config{}, watermill.NopLogger{}), testenv.NewRouter(t)
	router.AddMiddleware(tracing.Middleware, guard.Middleware)
	var tries testenv.Ledger
	router.AddHandler("charge", "orders", bus, "paid", tracing.Publisher(bus), func(msg *message.Message) ([]*message.Message, error) {
		if tries.Add(msg.UUID) == 1 {
			return nil, errors.ErrUnsupported
		}
		return []*message.Message{message.NewMessage("out", nil)}, nil
	})
	testenv.Start(t, router)

	ctx, root := provider.Tracer("test").Start(t.Context(), "checkout")
	for range 2 {
		require.NoError(t, tracing.Publisher(bus).Publish("orders", message.NewMessageWithContext(ctx, "a", nil)))
	}
	testenv.AwaitCount(t, "spans", 6, func() int { return len(spans.Ended()) })
	var got []string
	for _, span := range spans.Ended() {
		assert.Equal(t, root.SpanContext().TraceID(), span.SpanContext().TraceID())
		attributes := attribute.NewSet(span.Attributes()...)
		outcome, _ := attributes.Value("dedup.outcome")
		got = append(got, fmt.Sprint(span.Name(), ":", outcome.AsString(), ":", span.Status().Code))
	}
	assert.ElementsMatch(t, []string{
		"send orders::Unset", "send orders::Unset", "send paid::Unset",
		"process orders:failed:Error", "process orders:handled:Unset", "process orders:duplicate:Unset",
	}, got)
}

func TestRepublishedOutputStaysInItsFirstTrace(t *testing.T) {
	provider := sdk.NewTracerProvider()
	tracing := dedupotel.New(dedupotel.Config{Provider: provider})
	for name, wrap := range map[string]func(*dedup.Guard, message.HandlerFunc) message.HandlerFunc{
		"tracing outside": func(g *dedup.Guard, h message.HandlerFunc) message.HandlerFunc {
			return tracing.Middleware(g.Middleware(h))
		},
		"tracing inside": func(g *dedup.Guard, h message.HandlerFunc) message.HandlerFunc {
			return g.Middleware(tracing.Middleware(h))
		},
	} {
		t.Run(name, func(t *testing.T) {
			guard := testenv.NewGuard(t, memstore.New(memstore.Config{}), dedup.Config{})
			var want []string
			handler := wrap(guard.Guard, func(msg *message.Message) ([]*message.Message, error) {
				own, span := provider.Tracer("test").Start(t.Context(), "a trace of its own")
				delivery := trace.SpanContextFromContext(msg.Context()).TraceID().String()
				want = []string{delivery, span.SpanContext().TraceID().String(), delivery}
				return []*message.Message{message.NewMessage("plain", nil), message.NewMessageWithContext(own, "own", nil), msg}, nil
			})
			first, second := message.NewMessage("a", nil), message.NewMessage("a", nil)
			_, err := handler(first)
			require.NoError(t, err)
			first.Nack()
			outputs, err := handler(second)
			require.NoError(t, err)
			defer second.Ack()

			require.NoError(t, tracing.Publisher(gochannel.NewGoChannel(gochannel.Config{}, nil)).Publish("paid", outputs...))
			require.Len(t, outputs, len(want))
			for i, output := range outputs {
				assert.Contains(t, output.Metadata.Get("traceparent"), want[i], output.UUID)
			}
			assert.Equal(t, 1, guard.Events.Count(dedup.Republished))
		})
	}
}

func TestBinaryIDLeavesSpansExportable(t *testing.T) {
	spans := tracetest.NewSpanRecorder()
	tracing := dedupotel.New(dedupotel.Config{Provider: sdk.NewTracerProvider(sdk.WithSpanProcessor(spans))})
	_, err := tracing.Middleware(func(msg *message.Message) ([]*message.Message, error) {
		return nil, errors.New("no order " + msg.UUID)
	})(message.NewMessage("\xff\xfe", nil))
	require.Error(t, err)

	span := spans.Ended()[0]
	assert.True(t, utf8.ValidString(span.Status().Description))
	for _, a := range span.Attributes() {
		assert.True(t, utf8.ValidString(a.Value.AsString()), a.Key)
	}
}
