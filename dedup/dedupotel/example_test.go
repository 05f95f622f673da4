package dedupotel_test

import (
	"fmt"

	"github.com/ThreeDotsLabs/watermill/message"
	sdk "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/dedupotel"
	"github.com/watermilldedup/watermill-dedup/dedup/memstore"
)

func Example() {
	spans := tracetest.NewSpanRecorder()
	tracing := dedupotel.New(dedupotel.Config{Provider: sdk.NewTracerProvider(sdk.WithSpanProcessor(spans))})
	guard, _ := dedup.New(memstore.New(memstore.Config{}), dedup.Config{Namespace: "shop", Observer: dedupotel.Observe})
	defer guard.Close()

	// On a router: router.AddMiddleware(tracing.Middleware, guard.Middleware).
	handler := tracing.Middleware(guard.Middleware(message.PassthroughHandler))
	for range 2 {
		msg := message.NewMessage("1001", nil)
		_, _ = handler(msg)
		msg.Ack()
	}
	fmt.Println(spans.Ended()[1].Events()[0].Name)
	// Output: dedup.duplicate
}
