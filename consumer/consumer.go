// Package consumer runs deduplicated handlers on RabbitMQ queues. It bounds
// concurrency, retries failures after delays that the broker holds, parks what
// keeps failing in <queue>.dead, reconnects, and drains on shutdown.
package consumer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"slices"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/watermilldedup/watermill-dedup/internal/handoff"
)

// Consumer runs handlers on a Watermill router, each behind the Guard.
type Consumer struct {
	broker *broker
	ready  chan struct{}

	mu       sync.Mutex
	started  bool
	queues   []Queue
	handlers []message.NoPublishHandlerFunc
}

// New checks config. Nothing connects until [Consumer.Run].
func New(config Config) (*Consumer, error) {
	if config.Guard == nil {
		return nil, errors.New("consumer: Config.Guard is required; make one with dedup.New")
	}
	if config.Observer != nil {
		return nil, errors.New("consumer: Config.Observer is for a Subscriber; give the observer to the Guard")
	}
	b, err := newBroker(config)
	if err != nil {
		return nil, err
	}
	return &Consumer{broker: b, ready: make(chan struct{})}, nil
}

// Handle sets the handler of a queue. If it returns nil the message is acked.
// An error or a panic is retried; one marked by dedup.Permanent is parked at once.
func (c *Consumer) Handle(queue string, handler message.NoPublishHandlerFunc) {
	c.HandleQueue(Queue{Name: queue}, handler)
}

// HandleQueue is Handle for a queue with bindings or settings of its own. Both
// panic once Run has been called.
func (c *Consumer) HandleQueue(queue Queue, handler message.NoPublishHandlerFunc) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.started {
		panic("consumer: a handler was added after Run")
	}
	c.queues, c.handlers = append(c.queues, queue), append(c.handlers, handler)
}

// Ready is closed once every queue is declared and being consumed.
func (c *Consumer) Ready() <-chan struct{} { return c.ready }

// Run consumes until ctx ends. It then lets running handlers finish, acks them,
// returns the other messages to the broker unclaimed, and returns nil or
// [ErrDrainTimeout].
//
// At the start it fails if the broker refuses the user or the settings, or
// stays unreachable for 30 s. After that it reconnects for as long as it takes.
func (c *Consumer) Run(ctx context.Context) error {
	if err := c.start(); err != nil {
		return err
	}
	defer c.broker.sender.Close(0)
	router, err := message.NewRouter(message.RouterConfig{CloseTimeout: 100 * time.Millisecond}, watermill.NopLogger{})
	if err != nil {
		return fmt.Errorf("consumer: %w", err)
	}
	subs, err := c.broker.subscribe(ctx, c.queues, c.broker.checkMayCopy)
	if ctx.Err() != nil && err != nil {
		return nil
	} else if err != nil {
		return err
	}

	config, errs := c.broker.config, make([]error, len(subs)+1)
	var running sync.WaitGroup
	for i, sub := range subs {
		sub.captured, sub.out = true, make(chan *message.Message, sub.concurrency)
		guard := config.Guard.MiddlewareWith(*cmp.Or(c.queues[i].Dedup, &config.Dedup))
		router.AddConsumerHandler(sub.name(), sub.name(), feed(sub.out), c.handlers[i]).AddMiddleware(
			slices.Concat([]message.HandlerMiddleware{sub.capture}, config.OuterMiddleware, []message.HandlerMiddleware{guard}, config.Middleware)...)
		running.Go(func() { errs[i] = sub.run(ctx) })
	}
	close(c.ready)
	errs[len(subs)] = router.Run(ctx) // returns once every subscription has drained
	running.Wait()
	return errors.Join(errs...)
}

func (c *Consumer) start() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.started {
		return errors.New("consumer: Run may be called only once")
	}
	c.started = true
	if len(c.queues) == 0 {
		return errors.New("consumer: there is no handler; call Handle before Run")
	}
	seen := map[string]bool{}
	for i, q := range c.queues {
		t, err := newTopology(c.broker.config, q)
		switch {
		case err != nil:
			return err
		case c.handlers[i] == nil:
			return fmt.Errorf("consumer: queue %q: its handler is nil", t.name())
		case cmp.Or(q.Dedup, &c.broker.config.Dedup).Wait != 0:
			return fmt.Errorf("consumer: queue %q: Dedup.Wait has no use, as messages wait in the broker", t.name())
		case seen[t.name()]:
			return fmt.Errorf("consumer: queue %q has two handlers; for both to see each message, give each a queue bound to one exchange", t.name())
		}
		seen[t.name()] = true
	}
	return nil
}

// feed is a subscription that is already open, as the router wants it.
type feed <-chan *message.Message

func (f feed) Subscribe(context.Context, string) (<-chan *message.Message, error) { return f, nil }
func (feed) Close() error                                                         { return nil }

// capture is the outermost middleware. It tells the subscription how the handler
// ended, which the router's ack or nack cannot.
func (s *subscription) capture(h message.HandlerFunc) message.HandlerFunc {
	return func(msg *message.Message) ([]*message.Message, error) {
		growStack(0)
		t, _ := msg.Context().Value(trialKey{}).(*trial)
		err := errExited
		defer func() {
			if value := recover(); value != nil {
				err = fmt.Errorf("the handler panicked: %v", value)
				s.log.Error("consumer: a handler panicked", "error", err, "stack", string(debug.Stack()))
			}
			if err != nil {
				t.note.Fail(err, t.note.Failure().Blameless)
			}
			s.conclude(t, err == nil && !handoff.Nacked(msg))
		}()
		var outputs []*message.Message
		if outputs, err = h(msg); err == nil && len(outputs) > 0 {
			err = message.ErrOutputInNoPublisherHandler
		}
		return outputs, nil
	}
}

// growStack makes the router's new goroutine grow its stack now, while there is
// almost nothing on it to copy, rather than twice in the depths of the Guard.
//
//go:noinline
func growStack(i int) byte {
	var frame [4 << 10]byte
	frame[i]++
	return frame[len(frame)-1-i]
}

var errExited = errors.New("the handler ended its goroutine")
