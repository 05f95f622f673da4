package testenv

import (
	"context"
	"fmt"
	"sync"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"
)

// Runner is a consumer.
type Runner interface {
	Run(ctx context.Context) error
	Ready() <-chan struct{}
}

// Start runs r until t ends, or until stop, which returns what Run did.
func Start(t TB, r Runner) (stop func() error) {
	t.Helper()
	ctx, cancel := context.WithCancel(context.Background())
	result := make(chan error, 1)
	go func() { result <- r.Run(ctx) }()
	select {
	case <-r.Ready():
	case err := <-result:
		cancel()
		t.Fatalf("testenv: Run returned at once: %v", err)
	}
	stop = sync.OnceValue(func() error {
		cancel()
		return <-result
	})
	t.Cleanup(func() { _ = stop() })
	return stop
}

// Router is a Watermill router as a [Runner].
type Router struct{ *message.Router }

// NewRouter returns a router that logs nothing.
func NewRouter(t TB) Router {
	router, err := message.NewRouter(message.RouterConfig{}, watermill.NopLogger{})
	must(t, err)
	return Router{router}
}

// Ready implements [Runner].
func (r Router) Ready() <-chan struct{} { return r.Running() }

// Orders returns n messages with the IDs "0" and up, each times times in a row.
func Orders(n, times int) []amqp.Publishing {
	orders := make([]amqp.Publishing, n*times)
	for i := range orders {
		orders[i] = amqp.Publishing{MessageId: fmt.Sprint(i / times), Body: []byte("order")}
	}
	return orders
}
