package dedup_test

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

func TestBroadcastRunsOnceOnEachReplica(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		for _, replica := range []string{"web-0", "web-1"} {
			guard := testenv.NewGuard(t, r.store, dedup.Config{Namespace: "test"})
			router, bus, start := newRouter(t)
			handler := router.AddConsumerHandler("refresh", "prices", bus, func(*message.Message) error {
				r.ledger.Add(replica)
				return nil
			})
			handler.AddMiddleware(guard.MiddlewareWith(dedup.MiddlewareConfig{Scope: "refresh@" + replica}))
			start()
			require.NoError(t, bus.Publish("prices", newMessage("a"), newMessage("a")))
		}
		time.Sleep(time.Minute)
		assert.Equal(t, map[string]int{"web-0": 1, "web-1": 1}, r.ledger.Counts())
	})
}

// impatient has one message, and takes each delivery of it back after 30 s, as the
// subscriber with its name does. It lets the default waits run on a simulated
// clock; test/transports runs the real subscribers, with short deadlines.
type impatient struct {
	name     string
	timeouts atomic.Int64
}

func (s *impatient) String() string { return s.name }
func (s *impatient) Close() error   { return nil }

func (s *impatient) Subscribe(ctx context.Context, _ string) (<-chan *message.Message, error) {
	out := make(chan *message.Message)
	go func() {
		defer close(out)
		for ctx.Err() == nil && !s.deliver(ctx, out) {
			time.Sleep(time.Millisecond)
		}
		<-ctx.Done()
	}()
	return out, nil
}

func (s *impatient) deliver(ctx context.Context, out chan<- *message.Message) (acked bool) {
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	msg := message.NewMessageWithContext(ctx, "a", nil)
	out <- msg
	select {
	case <-msg.Acked():
		return true
	case <-msg.Nacked():
	case <-ctx.Done():
		s.timeouts.Add(1)
	}
	return false
}

func TestDeliveriesPastTheirDeadlineDoNotPileUp(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		router, _, start := newRouter(t)
		router.AddMiddleware(func(h message.HandlerFunc) message.HandlerFunc {
			return func(msg *message.Message) ([]*message.Message, error) {
				arrived := time.Now()
				defer func() { assert.LessOrEqual(t, time.Since(arrived), 31*time.Second) }()
				return h(msg)
			}
		}, r.Middleware)
		subscriber := &impatient{name: "sql.Subscriber"}
		router.AddConsumerHandler("charge", "orders", subscriber, func(msg *message.Message) error {
			if r.tries.Add(msg.UUID) < 5 {
				return dedup.Defer(errBoom, time.Hour)
			}
			r.ledger.Add(msg.UUID)
			return nil
		})
		r.store.fail()
		start()
		time.Sleep(time.Hour)
		r.store.heal()
		time.Sleep(time.Hour)
		assert.Equal(t, 1, r.ledger.Count("a"))
		assert.Greater(t, subscriber.timeouts.Load(), int64(100))
		assert.Contains(t, r.Log.String(), "share a pool")
	})
}

func TestNATSMessageIsNackedBeforeItsDeadline(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		router, _, start := newRouter(t)
		router.AddMiddleware(r.Middleware)
		subscriber := &impatient{name: "nats.Subscriber"}
		router.AddConsumerHandler("charge", "orders", subscriber, func(msg *message.Message) error {
			time.Sleep(15 * time.Second)
			if r.tries.Add(msg.UUID) < 5 {
				return dedup.Defer(errBoom, time.Hour)
			}
			r.ledger.Add(msg.UUID)
			return nil
		})
		r.store.fail()
		start()
		time.Sleep(time.Hour)
		r.store.heal()
		time.Sleep(time.Hour)
		assert.Equal(t, 1, r.ledger.Count("a"))
		assert.Zero(t, subscriber.timeouts.Load())
	})
}
