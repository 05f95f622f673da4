// Package consumertest runs a handler as the consumer would, through the real
// Guard and the real retry policy, with no broker and no waiting.
//
// It takes one message at a time, so it has no outages, crashes or rate limit.
package consumertest

import (
	"cmp"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/watermilldedup/watermill-dedup/consumer"
	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/memstore"
	"github.com/watermilldedup/watermill-dedup/internal/invoke"
	"github.com/watermilldedup/watermill-dedup/internal/policy"
	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
)

// MaxDeferrals is how often [Queue.Deliver] brings a deferred message back before
// it leaves it waiting.
const MaxDeferrals = 100

// Outcome is where a message ended up.
type Outcome string

// The outcomes.
const (
	Handled Outcome = "handled" // the handler succeeded, and the message was acked
	Skipped Outcome = "skipped" // it was a duplicate, and was acked
	Parked  Outcome = "parked"  // it is in the dead queue
	Waiting Outcome = "waiting" // it was deferred MaxDeferrals times
)

// Result is what became of a message.
type Result struct {
	Outcome Outcome
	// Retries and Deferrals count how often it came back, with and without
	// spending an attempt.
	Retries, Deferrals int
	// Waits is how long the broker would have held it, each time. The first is
	// for its own delay, if it has one.
	Waits []time.Duration
	// Err is its last error, if it was not acked.
	Err error
}

// Queue is a handler on a queue.
type Queue struct {
	t        testing.TB
	name     string
	chain    message.HandlerFunc
	policy   policy.Settings
	orderBy  dedup.KeyFunc
	onParked func(*message.Message, error)
}

// New returns the queue that HandleQueue would set up on a consumer with config.
// Config needs no URL. Without a Guard it gets one of its own, in memory.
func New(t testing.TB, config consumer.Config, queue consumer.Queue, handler message.NoPublishHandlerFunc) *Queue {
	t.Helper()
	if config.Guard == nil {
		guard, err := dedup.New(memstore.New(memstore.Config{}), dedup.Config{Namespace: "test", Logger: config.Logger})
		if err != nil {
			t.Fatalf("consumertest: %v", err)
		}
		t.Cleanup(func() { _ = guard.Close() })
		config.Guard = guard
	}
	if err := check(config, queue, handler); err != nil {
		t.Fatalf("consumertest: %v", err)
	}

	q := &Queue{t: t, name: queue.Name, onParked: config.OnParked}
	if config.Topology != nil {
		q.name = config.Topology.Queue.GenerateName(queue.Name)
	}
	q.policy = policy.Settings{RetryDelays: policy.Schedule(queue.RetryDelays, config.RetryDelays), Ordered: config.Ordered || queue.Ordered || queue.OrderBy != nil}
	q.orderBy = queue.OrderBy
	guard := []message.HandlerMiddleware{config.Guard.MiddlewareWith(*cmp.Or(queue.Dedup, &config.Dedup))}
	q.chain = invoke.Chain(handler, config.OuterMiddleware, guard, config.Middleware)
	return q
}

// check returns what a real consumer would refuse in the settings. It does not connect.
func check(config consumer.Config, queue consumer.Queue, handler message.NoPublishHandlerFunc) error {
	config.URL, config.URLs, config.TLS = "amqp://localhost", nil, nil
	c, err := consumer.New(config)
	if err != nil {
		return err
	}
	c.HandleQueue(queue, handler)
	_, err = c.Definitions()
	return err
}

// Deliver delivers msg until it is acked or parked. Each run gets a copy, so msg
// can be delivered again, as a duplicate. To give it a route or properties, call
// [consumer.SetDelivery] on it first.
func (q *Queue) Deliver(msg *message.Message) Result {
	q.t.Helper()
	ctx, err := invoke.Named(msg.Context(), q.name)
	if err != nil {
		q.t.Fatalf("consumertest: %v", err)
	}
	var history rabbit.History
	fresh := func() *message.Message {
		copied := msg.Copy()
		copied.Payload = append(message.Payload(nil), msg.Payload...)
		copied.SetContext(ctx)
		delivery := consumer.DeliveryOf(msg)
		delivery.Queue = q.name
		delivery.Attempt = history.Attempts + 1
		consumer.SetDelivery(copied, delivery)
		return copied
	}

	var result Result
	park := func(reason error) Result {
		if q.onParked != nil {
			q.onParked(fresh(), reason)
		}
		result.Outcome = Parked
		result.Err = reason
		return result
	}
	due, err := policy.DelayedUntil(msg.Metadata.Get, time.Now)
	if err == nil && q.orderBy != nil {
		_, err = policy.OrderKey(q.orderBy, fresh())
	}
	if err != nil {
		return park(err)
	}
	source := policy.FromMain
	if delay := time.Until(due); delay > 0 {
		result.Waits = append(result.Waits, delay)
		source = policy.FromDue
	}
	for result.Deferrals < MaxDeferrals {
		copied, run, now := fresh(), &hook{}, time.Now()
		dedup.SetHook(copied, run)
		ran := run.Call(q.chain, copied)
		decision := q.policy.OnVerdict(history, policy.Result{Source: source, Err: ran.Err, Started: now, Now: now})
		result.Err = decision.Err
		switch {
		case decision.Action == policy.Ack && ran.Skipped:
			result.Outcome = Skipped
			return result
		case decision.Action == policy.Ack:
			result.Outcome = Handled
			return result
		case decision.Action == policy.Park:
			return park(decision.Err)
		case decision.Outcome == dedup.Retried:
			result.Retries++
		default:
			result.Deferrals++
		}
		result.Waits = append(result.Waits, decision.Delay)
		history = decision.History
	}
	result.Outcome = Waiting
	return result
}

// hook completes the [dedup.Hook]. There is no health to report, and a test whose
// handler is stuck ends by its own timeout.
type hook struct{ invoke.Run }

func (*hook) StoreFailed(error) {}
func (*hook) Overran(error)     {}
