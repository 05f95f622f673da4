package dedupotel

import (
	"cmp"
	"context"
	"strings"

	"github.com/ThreeDotsLabs/watermill/message"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	semconv "go.opentelemetry.io/otel/semconv/v1.37.0"
	"go.opentelemetry.io/otel/trace"

	"github.com/watermilldedup/watermill-dedup/dedup"
)

// operation is one of those in OpenTelemetry's messaging conventions.
type operation struct {
	name string
	kind trace.SpanKind
}

var (
	sending    = operation{"send", trace.SpanKindProducer}
	processing = operation{"process", trace.SpanKindConsumer}
)

// systems holds the conventions' names for transports whose package has another.
var systems = map[string]string{
	"consumer": "rabbitmq", "publisher": "rabbitmq", "amqp": "rabbitmq", "googlecloud": "gcp_pubsub", "sqs": "aws_sqs", "sns": "aws.sns",
}

// start starts a span for msg. Transport is the name of a publisher's or subscriber's type.
func (t *Tracing) start(ctx context.Context, op operation, transport, topic string, msg *message.Message) (context.Context, trace.Span) {
	packageName, _, _ := strings.Cut(strings.TrimPrefix(transport, "*"), ".")
	attributes := []attribute.KeyValue{
		semconv.MessagingSystemKey.String(cmp.Or(t.system, systems[packageName], packageName, "watermill")),
		semconv.MessagingOperationName(op.name), semconv.MessagingOperationTypeKey.String(op.name),
		semconv.MessagingMessageBodySize(len(msg.Payload)),
	}
	name := op.name
	if topic != "" {
		topic = validText(topic)
		name += " " + topic
		attributes = append(attributes, semconv.MessagingDestinationName(topic))
	}
	ctx, span := t.tracer.Start(ctx, name, trace.WithSpanKind(op.kind), trace.WithAttributes(attributes...))
	setID(span, msg)
	return ctx, span
}

func setID(span trace.Span, msg *message.Message) {
	if msg.UUID != "" {
		span.SetAttributes(semconv.MessagingMessageID(validText(msg.UUID[:min(len(msg.UUID), dedup.MaxKey)])))
	}
}

// validText makes text fit for a span. OTLP refuses a whole batch over one string that is not UTF-8.
func validText(text string) string { return strings.ToValidUTF8(text, "\uFFFD") }

// annotate marks a span as failed. A deferral is no failure.
func annotate(span trace.Span, err error) {
	if verdict := dedup.VerdictOf(err); err != nil && (verdict.Kind != dedup.VerdictDefer || verdict.Refusal) {
		span.SetAttributes(semconv.ErrorType(err))
		span.SetStatus(codes.Error, validText(err.Error()))
	}
}
