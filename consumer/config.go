package consumer

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"slices"
	"time"

	wamqp "github.com/ThreeDotsLabs/watermill-amqp/v2/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/watermilldedup/watermill-dedup/dedup"
)

// Config sets up a [Consumer], which requires URL and Guard, or a [Subscriber].
type Config struct {
	// URL is the broker's address, amqp:// or amqps://.
	URL string
	// URLs are more nodes of the same cluster, tried when one does not answer.
	URLs []string
	// TLS is used for amqps:// addresses. Default the system's roots.
	TLS *tls.Config

	// Guard deduplicates every handler. The Consumer does not close it.
	Guard *dedup.Guard
	// Dedup adjusts the Guard's middleware. Its Scope defaults to the queue's
	// name. It takes no Wait: messages wait in the broker.
	Dedup dedup.MiddlewareConfig
	// Middleware runs inside the Guard, so duplicates do not reach it.
	Middleware []message.HandlerMiddleware
	// OuterMiddleware runs outside the Guard, for every delivery.
	OuterMiddleware []message.HandlerMiddleware

	// Concurrency is the most handlers that run at once for a queue. Default 64.
	Concurrency int
	// Prefetch is how many messages a queue sends ahead. All of them must be
	// handled within the broker's consumer timeout. Default 4 × Concurrency.
	Prefetch int
	// Ordered handles one message at a time, and retries it in place.
	Ordered bool
	// RetryDelays is the pause before each retry; after the last, the message is
	// parked. Default 1 s, 5 s, 30 s, 2 min. Empty but not nil means no retries.
	RetryDelays []time.Duration
	// DrainTimeout is how long shutdown waits for running handlers before it
	// cancels their contexts. Default 25 s.
	DrainTimeout time.Duration

	// Topology names, declares and binds queues as stock watermill-amqp does with
	// that config; a queue's name is then a topic. Its other settings are ignored.
	Topology *wamqp.Config
	// Marshaler decodes deliveries. Default [Marshaler].
	Marshaler wamqp.Marshaler
	// Observer, for a Subscriber, is told of retried, deferred and parked
	// messages. A Consumer tells its Guard's.
	Observer dedup.Observer
	// Logger gets failed messages and lost connections. Default slog.Default().
	Logger *slog.Logger
}

// Queue is a queue with settings of its own. Only Name is required.
type Queue struct {
	// Name is the queue's name. One that exists is used as it is; a missing one
	// is declared as a quorum queue.
	Name string
	// Bindings are made at start and after every reconnect.
	Bindings []Binding
	// Concurrency overrides the Config's.
	Concurrency int
	// Ordered turns on the ordered mode for this queue.
	Ordered bool
	// Dedup replaces the Config's.
	Dedup *dedup.MiddlewareConfig
}

// Binding binds a queue to an exchange.
type Binding struct {
	// Exchange is used as it is, or declared as durable if it is missing.
	Exchange string
	// Kind is the type that a missing exchange gets. Default "topic".
	Kind string
	// Key is the routing key or pattern.
	Key string
	// Arguments are for a headers exchange.
	Arguments amqp.Table
}

const (
	maxPrefetch = math.MaxUint16
	maxDelay    = math.MaxInt32 * time.Millisecond
)

func (c Config) withDefaults() Config {
	c.Concurrency = cmp.Or(c.Concurrency, 64)
	c.DrainTimeout = cmp.Or(c.DrainTimeout, 25*time.Second)
	c.Logger = cmp.Or(c.Logger, slog.Default())
	if c.RetryDelays = slices.Clone(c.RetryDelays); c.RetryDelays == nil {
		c.RetryDelays = []time.Duration{time.Second, 5 * time.Second, 30 * time.Second, 2 * time.Minute}
	}
	if c.Marshaler == nil {
		c.Marshaler = Marshaler{}
	}
	if c.Guard != nil {
		c.Observer = c.Guard.Observe
	}
	return c
}

func (c Config) validate() error {
	for _, delay := range c.RetryDelays {
		if delay < time.Millisecond || delay > maxDelay {
			return fmt.Errorf("Config.RetryDelays holds %v; each must be between 1ms and 24 days", delay)
		}
	}
	switch t := c.Topology; {
	case c.Prefetch < 0 || c.Prefetch > maxPrefetch:
		return fmt.Errorf("Config.Prefetch is %d; it must be between 1 and %d", c.Prefetch, maxPrefetch)
	case c.DrainTimeout < 0:
		return errors.New("Config.DrainTimeout must not be negative")
	case t != nil && (t.Queue.GenerateName == nil || t.Exchange.GenerateName == nil || t.TopologyBuilder == nil):
		return errors.New("Config.Topology needs Queue.GenerateName, Exchange.GenerateName and TopologyBuilder")
	}
	return validateConcurrency(c.Concurrency)
}

func validateConcurrency(n int) error {
	if n < 1 || n > maxPrefetch {
		return fmt.Errorf("the Concurrency is %d; it must be between 1 and %d", n, maxPrefetch)
	}
	return nil
}
