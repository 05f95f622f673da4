// Package consumer runs deduplicated handlers on RabbitMQ queues. It bounds
// concurrency, retries failures after delays that the broker holds, parks what
// keeps failing in <queue>.dead, reconnects, and drains on shutdown.
package consumer

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/watermilldedup/watermill-dedup/internal/invoke"
)

// Consumer runs handlers, each behind the Guard.
type Consumer struct {
	broker *broker
	ready  chan struct{}

	mu       sync.Mutex
	started  bool
	queues   []Queue
	subs     []*subscription
	mistakes []error // in the calls to HandleQueue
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

// Handle sets the handler of a queue. If it returns nil the message is acked. An
// error or a panic is retried, unless its dedup.Verdict says otherwise.
func (c *Consumer) Handle(queue string, handler message.NoPublishHandlerFunc) {
	c.HandleQueue(Queue{Name: queue}, handler)
}

// HandleQueue is Handle for a queue with bindings or settings of its own. Both
// panic once Run has been called. Run reports a mistake in either.
func (c *Consumer) HandleQueue(queue Queue, handler message.NoPublishHandlerFunc) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.started {
		panic("consumer: a handler was added after Run")
	}
	if err := c.add(queue, handler); err != nil {
		c.mistakes = append(c.mistakes, err)
	}
}

func (c *Consumer) add(queue Queue, handler message.NoPublishHandlerFunc) error {
	sub, err := c.broker.newSubscription(queue)
	switch {
	case err != nil:
		return err
	case handler == nil:
		return sub.failed(errors.New("its handler is nil"))
	case sub.config.Dedup.Wait != 0:
		return sub.failed(errors.New("Dedup.Wait has no use, as messages wait in the broker"))
	case c.find(sub.name()) != nil:
		return fmt.Errorf("consumer: queue %q has two handlers; for both to see each message, give each a queue bound to one exchange", sub.name())
	}
	guard := []message.HandlerMiddleware{sub.config.Guard.MiddlewareWith(sub.config.Dedup)}
	chain := invoke.Chain(handler, sub.config.OuterMiddleware, guard, sub.config.Middleware)
	sub.handle = func(r *run, msg *message.Message) invoke.Result { return r.Call(chain, msg) }
	c.queues = append(c.queues, queue)
	c.subs = append(c.subs, sub)
	return nil
}

// find returns the subscription to a queue, or nil. c.mu is held.
func (c *Consumer) find(queue string) *subscription {
	for _, sub := range c.subs {
		if sub.name() == queue {
			return sub
		}
	}
	return nil
}

// Ready is closed once every queue is declared and being consumed, and what an
// earlier process left unacked has been secured.
func (c *Consumer) Ready() <-chan struct{} { return c.ready }

// Run consumes until ctx ends. It then returns the messages that have not
// started to the broker, lets running handlers finish, acks them, and returns nil
// or [ErrDrainTimeout].
//
// At the start it fails if the broker refuses the user or the settings, or
// stays unreachable for 30 s. After that it reconnects for as long as it takes.
func (c *Consumer) Run(ctx context.Context) error {
	if err := c.begin(); err != nil {
		return err
	}
	defer c.broker.sender.Close(0)
	wait, err := c.broker.start(ctx, c.subs, c.broker.checkMayCopy)
	if err != nil && ctx.Err() != nil {
		return nil
	} else if err != nil {
		return err
	}
	close(c.ready)
	return wait()
}

func (c *Consumer) begin() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.started {
		return errors.New("consumer: Run may be called only once")
	}
	c.started = true
	return c.mistake()
}

// mistake returns what is wrong with the handlers. c.mu is held.
func (c *Consumer) mistake() error {
	if len(c.subs)+len(c.mistakes) == 0 {
		return errors.New("consumer: there is no handler; call Handle before Run")
	}
	return errors.Join(c.mistakes...)
}

// Pause stops taking a queue's messages, and gives back those that have not
// started. Running handlers finish; it does not wait for them, so one may call it.
// It fails only for a queue that has no handler.
func (c *Consumer) Pause(queue string) error { return c.setPaused(queue, true) }

// Resume undoes [Consumer.Pause].
func (c *Consumer) Resume(queue string) error { return c.setPaused(queue, false) }

func (c *Consumer) setPaused(queue string, paused bool) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, sub := range c.subs {
		if sub.name() == queue || sub.topic == queue {
			sub.pause.set(paused)
			return nil
		}
	}
	return fmt.Errorf("consumer: queue %.80q has no handler", queue)
}
