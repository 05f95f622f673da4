package consumer

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"time"

	wamqp "github.com/ThreeDotsLabs/watermill-amqp/v2/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/policy"
	"github.com/watermilldedup/watermill-dedup/internal/usercode"
)

// Config sets up a [Consumer], which requires URL and Guard, or a [Subscriber].
type Config struct {
	// URL is the broker's address, amqp:// or amqps://.
	URL string
	// URLs are more nodes of the same cluster, tried when one does not answer.
	URLs []string
	// TLS is used for amqps:// addresses. Default the system's roots.
	TLS *tls.Config
	// Credentials, if set, is called at each connect, in place of the URL's user
	// and password.
	Credentials func(ctx context.Context) (user, password string, err error)
	// ConnectionName starts the names under which the broker lists our
	// connections. Default the program's name.
	ConnectionName string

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
	// Prefetch is the most messages that a queue sends ahead. Fewer are taken at
	// the start, and while handlers are slow, unless the queue is ordered. Default
	// 4 × Concurrency, or 32 with Ordered.
	Prefetch int
	// PrefetchBytes is about the most bytes of a queue's messages that are in hand.
	// One message is always taken, however large, and an ordered queue always takes
	// its Prefetch. Default 16 MiB.
	PrefetchBytes int
	// RateLimit is the most deliveries a second that this process handles, for
	// each queue. Default no limit.
	RateLimit float64
	// Ordered handles a queue's messages in order, one at a time. It is
	// [Queue.OrderBy] with one key for all.
	Ordered bool
	// RetryDelays is the pause before each retry; after the last, the message is
	// parked. Default 1 s, 5 s, 30 s, 2 min. Empty but not nil means no retries.
	RetryDelays []time.Duration
	// IgnoreOutages spends attempts even when many messages fail and none succeeds.
	// By default that is taken for an outage, and the queue is only probed.
	IgnoreOutages bool
	// OnParked is called once a message is in the dead queue, and before the
	// original is acked, so a crash can repeat the call but not skip it.
	OnParked func(msg *message.Message, reason error)
	// DrainTimeout is how long shutdown waits for running handlers before it
	// cancels their contexts. Default 25 s.
	DrainTimeout time.Duration

	// Topology names, declares and binds queues as stock watermill-amqp does with
	// that config; a queue's name is then a topic. Its other settings are ignored.
	Topology *wamqp.Config
	// Marshaler decodes deliveries. Default [Marshaler].
	Marshaler wamqp.Marshaler
	// Observer, for a Subscriber, is told of retried, deferred and parked
	// messages, and of each queue's state. A Consumer tells its Guard's.
	Observer dedup.Observer
	// Logger gets failed messages and lost connections. Default slog.Default().
	Logger *slog.Logger
}

// Queue is a queue with settings of its own. Only Name is required.
type Queue struct {
	// Name is the queue's name. One that exists is used as it is; a missing one
	// is declared as a quorum queue.
	Name string
	// Arguments, if not nil, are what a missing queue is declared with instead.
	// Empty ones give the plain queue that Celery and stock Watermill declare.
	Arguments amqp.Table
	// Bindings are made at start and after every reconnect.
	Bindings []Binding
	// Concurrency and RateLimit override the Config's.
	Concurrency int
	RateLimit   float64
	// RetryDelays, if not nil, replaces the Config's.
	RetryDelays []time.Duration
	// Ordered and IgnoreOutages turn those settings on for this queue.
	Ordered, IgnoreOutages bool
	// Dedup replaces the Config's.
	Dedup *dedup.MiddlewareConfig

	// OrderBy makes messages with the same key take effect in the queue's order, one
	// at a time. Other keys run at once, and a message with no key runs unordered.
	// One replica is active, unless there are Partitions.
	OrderBy dedup.KeyFunc
	// Partitions spreads the keys of OrderBy over that many queues, at most 64, which
	// the replicas share among themselves. It may be changed in a rolling deploy.
	Partitions int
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
	// orderedPrefetch keeps one handler busy, while few messages wait behind a slow one.
	orderedPrefetch = 32
	maxPartitions   = 64
	maxDelay        = math.MaxInt32 * time.Millisecond
)

func (c Config) withDefaults() Config {
	c.Concurrency = cmp.Or(c.Concurrency, 64)
	c.DrainTimeout = cmp.Or(c.DrainTimeout, 25*time.Second)
	c.PrefetchBytes = cmp.Or(c.PrefetchBytes, 16<<20)
	c.Logger = usercode.Logger(c.Logger)
	c.RetryDelays = policy.Schedule(c.RetryDelays)
	if c.Marshaler == nil {
		c.Marshaler = Marshaler{}
	}
	if c.Guard != nil {
		c.Observer = c.Guard.Observe
	}
	return c
}

// forQueue returns the settings that hold for q.
func (c Config) forQueue(q Queue) Config {
	c.Concurrency = cmp.Or(q.Concurrency, c.Concurrency)
	c.RateLimit = cmp.Or(q.RateLimit, c.RateLimit)
	c.Ordered = (c.Ordered || q.Ordered) && q.OrderBy == nil
	if c.Ordered {
		c.Concurrency = 1
		c.Prefetch = cmp.Or(c.Prefetch, orderedPrefetch)
	}
	c.Prefetch = cmp.Or(c.Prefetch, min(4*max(c.Concurrency, 1), maxPrefetch))
	c.IgnoreOutages = c.IgnoreOutages || q.IgnoreOutages
	c.RetryDelays = policy.Schedule(q.RetryDelays, c.RetryDelays)
	if q.Dedup != nil {
		c.Dedup = *q.Dedup
	}
	return c
}

func (c Config) validate() error {
	for _, delay := range c.RetryDelays {
		if delay < time.Millisecond || delay > maxDelay {
			return fmt.Errorf("RetryDelays holds %v; each must be between 1ms and 24 days", delay)
		}
	}
	switch t := c.Topology; {
	case c.Concurrency < 1 || c.Concurrency > maxPrefetch:
		return fmt.Errorf("the Concurrency is %d; it must be between 1 and %d", c.Concurrency, maxPrefetch)
	case c.Prefetch < 0 || c.Prefetch > maxPrefetch:
		return fmt.Errorf("Config.Prefetch is %d; it must be between 1 and %d", c.Prefetch, maxPrefetch)
	case c.PrefetchBytes < 0:
		return errors.New("Config.PrefetchBytes must not be negative")
	case c.RateLimit < 0 || math.IsNaN(c.RateLimit) || math.IsInf(c.RateLimit, 0):
		return fmt.Errorf("the RateLimit is %v; it must be a positive number, or zero for none", c.RateLimit)
	case c.DrainTimeout < 0:
		return errors.New("Config.DrainTimeout must not be negative")
	case t != nil && (t.Queue.GenerateName == nil || t.Exchange.GenerateName == nil || t.TopologyBuilder == nil):
		return errors.New("Config.Topology needs Queue.GenerateName, Exchange.GenerateName and TopologyBuilder")
	}
	return nil
}

func (q Queue) validate() error {
	switch {
	case q.Ordered && q.OrderBy != nil:
		return errors.New("it has both Ordered and OrderBy; Ordered is for one order over all its messages")
	case q.Partitions < 0 || q.Partitions > maxPartitions:
		return fmt.Errorf("it has %d Partitions; there may be up to %d", q.Partitions, maxPartitions)
	case q.Partitions > 0 && q.OrderBy == nil:
		return errors.New("it has Partitions, and needs OrderBy to tell which message goes to which")
	}
	return nil
}
