package invoke

import (
	"context"
	"slices"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
)

// Chain puts handler inside the middleware. The first is the outermost.
func Chain(handler message.NoPublishHandlerFunc, middleware ...[]message.HandlerMiddleware) message.HandlerFunc {
	chain := func(msg *message.Message) ([]*message.Message, error) { return nil, handler(msg) }
	for _, wrap := range slices.Backward(slices.Concat(middleware...)) {
		chain = wrap(chain)
	}
	return chain
}

// Named returns ctx with name as Watermill's handler name and topic, which the
// Guard and users' middleware read. Only a router can set those, so one is run
// for a single message.
func Named(ctx context.Context, name string) (context.Context, error) {
	router, err := message.NewRouter(message.RouterConfig{}, watermill.NopLogger{})
	if err != nil {
		return nil, err
	}
	msg := message.NewMessageWithContext(ctx, "", nil)
	router.AddConsumerHandler(name, name, single{msg}, func(*message.Message) error { return nil })
	if err := router.Run(context.Background()); err != nil {
		return nil, err
	}
	return msg.Context(), nil
}

// single is a subscriber with one message.
type single struct{ msg *message.Message }

func (s single) Subscribe(context.Context, string) (<-chan *message.Message, error) {
	messages := make(chan *message.Message, 1)
	messages <- s.msg
	close(messages)
	return messages, nil
}

// String is what Watermill gives middleware as the subscriber's name.
func (single) String() string { return "consumer.Consumer" }

func (single) Close() error { return nil }
