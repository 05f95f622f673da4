// Package dedupotel puts each message's outcome on an OpenTelemetry span, in the
// trace that its publisher started.
//
// Wrap the publisher in [Tracing.Publisher], put [Tracing.Middleware] outside the
// Guard's, and give the Guard [Observe].
package dedupotel

import (
	"context"
	"fmt"
	"slices"

	"github.com/ThreeDotsLabs/watermill/message"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"github.com/watermilldedup/watermill-dedup/dedup"
)

// Config adjusts a [Tracing]. The zero value is ready to use.
type Config struct {
	// Provider makes the spans. Default the global one.
	Provider trace.TracerProvider
	// Propagator carries the trace in metadata. Default W3C Trace Context.
	Propagator propagation.TextMapPropagator
	// System is the spans' messaging.system. Default "rabbitmq" for our consumer and
	// publisher and for watermill-amqp, and otherwise the name of the transport's package.
	System string
}

// Tracing starts spans for messages.
type Tracing struct {
	tracer     trace.Tracer
	propagator propagation.TextMapPropagator
	system     string
}

// New returns a Tracing.
func New(config Config) *Tracing {
	if config.Provider == nil {
		config.Provider = otel.GetTracerProvider()
	}
	if config.Propagator == nil {
		config.Propagator = propagation.TraceContext{}
	}
	return &Tracing{config.Provider.Tracer("github.com/watermilldedup/watermill-dedup"), config.Propagator, config.System}
}

// Observe is a [dedup.Observer]. It adds each outcome to the current span as an
// event, and sets the attribute dedup.outcome to the latest. It works on any
// span, such as an HTTP server's. Keys are left out.
func Observe(ctx context.Context, e dedup.Event) {
	span := trace.SpanFromContext(ctx)
	if !span.IsRecording() || e.Namespace == "" {
		return
	}
	span.AddEvent("dedup." + string(e.Outcome))
	span.SetAttributes(attribute.String("dedup.outcome", string(e.Outcome)),
		attribute.String("dedup.namespace", validText(e.Namespace)), attribute.String("dedup.scope", validText(e.Scope)))
}

// Middleware is Watermill middleware that handles each delivery in a span.
func (t *Tracing) Middleware(h message.HandlerFunc) message.HandlerFunc {
	return func(msg *message.Message) (outputs []*message.Message, err error) {
		ctx, span := t.startProcessing(msg)
		defer span.End()
		defer msg.SetContext(msg.Context())
		msg.SetContext(dedup.ContextWithCarrier(ctx, carrier{t.propagator}))

		outputs, err = h(msg)
		outputs = slices.Clone(outputs)
		for i, output := range outputs {
			if output == nil {
				continue
			}
			// A Guard further out stores what it is given, so the trace goes in the
			// metadata too. That takes a copy, as the output may be the input, or
			// share its metadata.
			outputs[i] = output.Copy()
			outputs[i].SetContext(traced(output.Context(), ctx))
			carrier{t.propagator}.Save(ctx, outputs[i])
		}
		annotate(span, err)
		return outputs, err
	}
}

// startProcessing starts a delivery's span. A message that came with no trace is given
// this one, so that its retries join it. That is always written as W3C Trace Context,
// which the consumer keeps for them.
func (t *Tracing) startProcessing(msg *message.Message) (context.Context, trace.Span) {
	if msg.Metadata == nil {
		msg.Metadata = message.Metadata{}
	}
	headers, standard := propagation.MapCarrier(msg.Metadata), propagation.TraceContext{}
	ctx := t.propagator.Extract(standard.Extract(msg.Context(), headers), headers)
	hasTrace := trace.SpanContextFromContext(ctx).IsValid()
	ctx, span := t.start(ctx, processing, message.SubscriberNameFromCtx(ctx), message.SubscribeTopicFromCtx(ctx), msg)
	if !hasTrace {
		standard.Inject(ctx, headers)
	}
	return ctx, span
}

// traced returns ctx, with the span of fallback if it has none of its own.
func traced(ctx, fallback context.Context) context.Context {
	if trace.SpanContextFromContext(ctx).IsValid() {
		return ctx
	}
	return trace.ContextWithSpan(ctx, trace.SpanFromContext(fallback))
}

// carrier is the [dedup.Carrier] that keeps a stored output in its trace.
type carrier struct{ propagator propagation.TextMapPropagator }

func (c carrier) Save(ctx context.Context, output *message.Message) {
	c.propagator.Inject(traced(output.Context(), ctx), propagation.MapCarrier(output.Metadata))
}

func (c carrier) Restore(output *message.Message) {
	output.SetContext(c.propagator.Extract(output.Context(), propagation.MapCarrier(output.Metadata)))
}

// Publisher wraps p so that each message gets a span, and carries its trace.
func (t *Tracing) Publisher(p message.Publisher) message.Publisher {
	return &publisher{p, t, fmt.Sprintf("%T", p)}
}

type publisher struct {
	message.Publisher
	tracing  *Tracing
	typeName string
}

func (p *publisher) Publish(topic string, messages ...*message.Message) (err error) {
	for _, msg := range messages {
		if msg == nil {
			continue
		}
		if msg.Metadata == nil {
			msg.Metadata = message.Metadata{}
		}
		ctx, headers := msg.Context(), propagation.MapCarrier(msg.Metadata)
		if !trace.SpanContextFromContext(ctx).IsValid() { // an outbox relays a trace in the metadata alone
			ctx = p.tracing.propagator.Extract(ctx, headers)
		}
		ctx, span := p.tracing.start(ctx, sending, p.typeName, topic, msg)
		p.tracing.propagator.Inject(ctx, headers)
		defer func() {
			setID(span, msg) // The publisher may have given it one.
			annotate(span, err)
			span.End()
		}()
	}
	return p.Publisher.Publish(topic, messages...)
}
