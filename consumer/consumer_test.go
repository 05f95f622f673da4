package consumer_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/consumer"
	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

func TestThousandOrdersSentTwiceWithATenthFailingOnce(t *testing.T) {
	for kind, args := range map[string]amqp.Table{"missing": nil, "classic": {"x-max-priority": 3}, "quorum": testenv.Quorum()} {
		t.Run(kind, func(t *testing.T) {
			r := newRig(t, dedup.Config{})
			if args != nil {
				broker().Declare(t, r.queue, args)
			}
			stop := r.start(consumer.Config{}, func(msg *message.Message) error {
				if strings.HasSuffix(msg.UUID, "0") && r.tries.Add(msg.UUID) == 1 {
					return errBoom
				}
				return r.effect(msg)
			})
			r.send(testenv.Orders(1000, 2)...)
			r.finish(stop, 1000, 2000)
			assert.Equal(t, 100, r.Events.Count(dedup.Retried))
		})
	}
}

func TestOneIDFannedOutToTwoHandlers(t *testing.T) {
	r := newRig(t, dedup.Config{})
	c := r.consumer(consumer.Config{})
	for _, queue := range []string{r.queue, r.queue + "_mail"} {
		c.HandleQueue(consumer.Queue{Name: queue, Bindings: []consumer.Binding{{Exchange: r.queue, Key: "order.*"}}}, func(msg *message.Message) error {
			id, _ := dedup.IDFromContext(msg.Context())
			assert.Equal(t, queue, id.Scope)
			r.ledger.Add(dedup.StableKey(msg.Context()))
			return nil
		})
	}
	stop, ch := testenv.Start(t, c), broker().Channel(t)
	for _, order := range testenv.Orders(10, 2) {
		require.NoError(t, ch.Publish(r.queue, "order.paid", false, false, order))
	}
	r.finish(stop, 20, 40)
}

func TestHandlerRunsForThreeLeases(t *testing.T) {
	r := newRig(t, dedup.Config{Lease: 2 * time.Second})
	stop := r.start(consumer.Config{RetryDelays: []time.Duration{}}, func(msg *message.Message) error {
		time.Sleep(6 * time.Second)
		assert.NoError(t, msg.Context().Err())
		return r.effect(msg)
	})
	r.send(testenv.Orders(1, 3)...)
	r.finish(stop, 1, 3)
	assert.Positive(t, r.Events.Count(dedup.Deferred), "the twins waited in the broker, at no cost to their attempts")
}

func TestForeignMessagesAndDeadLetterExchanges(t *testing.T) {
	r := newRig(t, dedup.Config{})
	stop := r.start(consumer.Config{}, func(msg *message.Message) error {
		assert.Equal(t, "42", msg.Metadata.Get("count"))
		if msg.UUID == "expired" {
			assert.Contains(t, msg.Metadata.Get("x-death"), `"reason":"expired"`)
		}
		return r.effect(msg)
	})
	headers := amqp.Table{"count": int32(42)}
	plain, expired := amqp.Publishing{MessageId: "plain", Headers: headers}, amqp.Publishing{MessageId: "expired", Headers: headers}
	r.send(plain, plain)
	broker().Declare(t, r.queue+"_before", amqp.Table{"x-message-ttl": 1, "x-dead-letter-exchange": "", "x-dead-letter-routing-key": r.queue})
	broker().Publish(t, r.queue+"_before", expired, expired)
	r.finish(stop, 2, 4)
}

func TestFailureIsRetriedThenParkedIntact(t *testing.T) {
	r := newRig(t, dedup.Config{})
	times := make(chan time.Time, 10)
	r.start(consumer.Config{RetryDelays: []time.Duration{300 * time.Millisecond, 900 * time.Millisecond}}, func(msg *message.Message) error {
		times <- time.Now()
		assert.Equal(t, message.Metadata{"n": "7", "nested": `{"a":[true]}`, "CC": `["nowhere"]`}, withoutCount(msg.Metadata), "every try sees the same message")
		assert.Equal(t, "body", string(msg.Payload))
		clear(msg.Payload)
		msg.Metadata.Set("n", "changed")
		msg.Ack()
		return errBoom
	})
	sent := amqp.Publishing{
		MessageId: "a", Body: []byte("body"), Headers: amqp.Table{"n": int64(7), "nested": amqp.Table{"a": []any{true}}, "CC": []any{"nowhere"}},
		ContentType: "text/plain", ContentEncoding: "identity", Priority: 2, CorrelationId: "c", ReplyTo: "r",
		Timestamp: time.Unix(1e9, 0), Type: "t", AppId: "app", UserId: "guest", Expiration: "600000",
	}
	r.send(sent)

	dead := broker().Take(t, r.queue+".dead", 1)[0]
	require.Len(t, times, 3)
	first, second, third := <-times, <-times, <-times
	assert.GreaterOrEqual(t, second.Sub(first), 300*time.Millisecond)
	assert.GreaterOrEqual(t, third.Sub(second), 900*time.Millisecond)

	assert.NotEmpty(t, dead.Headers["x-dedup-parked-at"])
	delete(dead.Headers, "x-dedup-parked-at")
	delete(dead.Headers, "x-delivery-count")
	assert.Equal(t, amqp.Table{
		"n": int64(7), "nested": amqp.Table{"a": []any{true}},
		"x-dedup-reason": "boom", "x-dedup-attempts": "3", "x-dedup-routing-key": r.queue,
		"x-dedup-cc": []any{"nowhere"}, "x-dedup-user-id": "guest", "x-dedup-expiration": "600000",
	}, dead.Headers)
	assert.Equal(t,
		[]any{sent.MessageId, sent.Body, sent.ContentType, sent.ContentEncoding, sent.Priority, sent.CorrelationId, sent.ReplyTo, sent.Timestamp.Unix(), sent.Type, sent.AppId, amqp.Persistent, ""},
		[]any{dead.MessageId, dead.Body, dead.ContentType, dead.ContentEncoding, dead.Priority, dead.CorrelationId, dead.ReplyTo, dead.Timestamp.Unix(), dead.Type, dead.AppId, dead.DeliveryMode, dead.Expiration})
}

// withoutCount drops a header that RabbitMQ 3 puts on first deliveries too.
func withoutCount(metadata message.Metadata) message.Metadata {
	delete(metadata, "x-delivery-count")
	return metadata
}

func TestFirstRetryComesAfterASecond(t *testing.T) {
	r := newRig(t, dedup.Config{})
	var failed atomic.Int64
	stop := r.start(consumer.Config{}, func(msg *message.Message) error {
		if failed.CompareAndSwap(0, time.Now().UnixMilli()) {
			panic("the first time")
		}
		assert.GreaterOrEqual(t, time.Now().UnixMilli()-failed.Load(), int64(1000))
		return r.effect(msg)
	})
	r.send(amqp.Publishing{MessageId: "a", Headers: amqp.Table{"x-dedup-attempts": "99"}}) // a producer's header is not our count
	r.finish(stop, 1, 1)
	assert.Contains(t, r.Log.String(), "in=1s")
}

type pickyMarshaler struct{ consumer.Marshaler }

func (m pickyMarshaler) Unmarshal(d amqp.Delivery) (*message.Message, error) {
	switch d.MessageId {
	case "undecodable":
		return nil, errors.New("not protobuf")
	case "explosive":
		panic("index out of range")
	}
	return m.Marshaler.Unmarshal(d)
}

func TestHopelessMessagesAreParkedAtOnce(t *testing.T) {
	r := newRig(t, dedup.Config{Namespace: "hopeless"})
	stop := r.start(consumer.Config{Marshaler: pickyMarshaler{}, RetryDelays: []time.Duration{time.Hour}}, func(msg *message.Message) error {
		switch msg.UUID {
		case "permanent":
			return fmt.Errorf("charge: %w", dedup.Permanent(errors.New("no such card"+strings.Repeat("!", 1<<20))))
		case "crowded":
			return errBoom
		}
		return r.effect(msg)
	})
	require.NoError(t, redisServer().Admin.Set(t.Context(), "dedup:hopeless:"+r.queue+":foreign", "1", 0).Err())
	want := map[string]string{
		"": "has no ID", "permanent": "no such card", "undecodable": "not protobuf", "explosive": "index out of range",
		"foreign": "unreadable", "long": "the limit is 512", "crowded": "",
	}
	for id := range want {
		msg := amqp.Publishing{MessageId: id, Body: []byte("secret")}
		switch id {
		case "long":
			msg.Headers = amqp.Table{"_watermill_message_uuid": strings.Repeat("k", 100_000)}
		case "crowded": // so full of headers that none can be added
			msg.Headers = amqp.Table{"filler": strings.Repeat("f", 128<<10-330)}
		}
		r.send(msg)
	}
	r.send(testenv.Orders(5, 1)...)

	for _, dead := range broker().Take(t, r.queue+".dead", len(want)) {
		reason, _ := dead.Headers["x-dedup-reason"].(string)
		assert.Contains(t, reason, want[dead.MessageId])
		assert.Equal(t, "secret", string(dead.Body))
		delete(want, dead.MessageId)
	}
	assert.Empty(t, want)
	r.finish(stop, 5, 5)
	assert.NotContains(t, r.Log.String(), "secret")
}

func TestOriginalIsKeptUntilItsCopyIsConfirmed(t *testing.T) {
	r := newRig(t, dedup.Config{})
	broker().Declare(t, r.queue+".dead", amqp.Table{"x-max-length": 0, "x-overflow": "reject-publish"})
	stop := r.start(consumer.Config{}, func(*message.Message) error { return dedup.Permanent(errBoom) })
	r.send(testenv.Orders(1, 1)...)
	testenv.AwaitCount(t, "a refused copy", 1, func() int { return strings.Count(r.Log.String(), "cannot copy") })
	require.NoError(t, stop())
	assert.Equal(t, "0", broker().Take(t, r.queue, 1)[0].MessageId)
}

func TestDeletedDeadQueueIsDeclaredAgain(t *testing.T) {
	r := newRig(t, dedup.Config{})
	r.start(consumer.Config{}, func(*message.Message) error { return dedup.Permanent(errBoom) })
	_, err := broker().Channel(t).QueueDelete(r.queue+".dead", false, false, false)
	require.NoError(t, err)
	r.send(testenv.Orders(1, 1)...)
	r.Events.Await(t, 1, dedup.DeadLettered)
	assert.Equal(t, "0", broker().Take(t, r.queue+".dead", 1)[0].MessageId)
}

func TestMissingQueueGetsSafeDeadLettering(t *testing.T) {
	r := newRig(t, dedup.Config{})
	r.start(consumer.Config{}, r.effect)
	broker().Declare(t, r.queue, amqp.Table{ // fails unless it is equivalent
		"x-queue-type": "quorum", "x-dead-letter-exchange": "", "x-dead-letter-routing-key": r.queue + ".dead",
		"x-dead-letter-strategy": "at-least-once", "x-overflow": "reject-publish",
	})
	assert.Zero(t, broker().Depth(t, r.queue+".dedup.due", r.queue+".dedup.wait.1s", r.queue+".dedup.wait.2m0s", r.queue+".dedup.suspect", r.queue+".dead"))
}

func TestSlowHandlerHoldsUpNoOtherAndIsNotAckedWithThem(t *testing.T) {
	r := newRig(t, dedup.Config{})
	release := make(chan struct{})
	defer close(release)
	var running, most atomic.Int32
	stop := r.start(consumer.Config{Concurrency: 4, DrainTimeout: 200 * time.Millisecond}, func(msg *message.Message) error {
		if n := running.Add(1); n > most.Load() {
			most.Store(n)
		}
		defer running.Add(-1)
		if msg.UUID == "0" {
			<-release
			assert.ErrorIs(t, context.Cause(msg.Context()), consumer.ErrDrainTimeout)
			return errBoom
		}
		time.Sleep(time.Millisecond)
		return r.effect(msg)
	})
	r.send(testenv.Orders(300, 1)...)
	r.Events.Await(t, 299, dedup.Handled)
	assert.LessOrEqual(t, most.Load(), int32(4))
	require.ErrorIs(t, stop(), consumer.ErrDrainTimeout)
	assert.Equal(t, "0", broker().Take(t, r.queue, 1)[0].MessageId)
	assert.Zero(t, broker().Depth(t, r.queue))
}

func TestShutdownFinishesRunningHandlersAndReturnsTheRest(t *testing.T) {
	r := newRig(t, dedup.Config{})
	release := make(chan struct{})
	stop := r.start(consumer.Config{Concurrency: 5}, func(msg *message.Message) error {
		<-release
		assert.NoError(t, msg.Context().Err())
		return r.effect(msg)
	})
	r.send(testenv.Orders(50, 1)...)
	r.Events.Await(t, 5, dedup.Started)
	time.AfterFunc(time.Second, func() { close(release) })
	require.NoError(t, stop())

	assert.Equal(t, 5, r.ledger.Keys())
	for _, returned := range broker().Take(t, r.queue, 45) {
		status, err := r.Inspect(t.Context(), r.queue, returned.MessageId)
		require.NoError(t, err)
		assert.Equal(t, dedup.Absent, status.State)
	}
	assert.Zero(t, broker().Depth(t, r.queue))
}

func TestOrderedModeRetriesInPlace(t *testing.T) {
	r := newRig(t, dedup.Config{})
	var seen []string
	stop := r.start(consumer.Config{Ordered: true, RetryDelays: quickly}, func(msg *message.Message) error {
		seen = append(seen, msg.UUID)
		if n := r.tries.Add(msg.UUID); msg.UUID == "1" && n == 1 || msg.UUID == "2" {
			return errBoom
		}
		return r.effect(msg)
	})
	r.send(testenv.Orders(4, 1)...)
	assert.Equal(t, "3", broker().Take(t, r.queue+".dead", 1)[0].Headers["x-dedup-attempts"])
	r.finish(stop, 3, 3)
	assert.Equal(t, []string{"0", "1", "1", "2", "2", "2", "3"}, seen)
}

func TestOrderedModeTakesWhatRetriesWereLeft(t *testing.T) {
	r := newRig(t, dedup.Config{})
	stop := r.start(consumer.Config{}, func(*message.Message) error { return errBoom })
	r.send(testenv.Orders(1, 1)...)
	r.Events.Await(t, 1, dedup.Retried)
	require.NoError(t, stop())
	r.finish(r.start(consumer.Config{Ordered: true}, r.effect), 1, 1)

	c := r.consumer(consumer.Config{Ordered: true, RetryDelays: []time.Duration{time.Hour}})
	c.Handle(r.queue, r.effect)
	require.ErrorContains(t, c.Run(t.Context()), "consumer timeout")
}

func TestUsersMiddlewareAndKey(t *testing.T) {
	r := newRig(t, dedup.Config{})
	counting := func(name string) []message.HandlerMiddleware {
		return []message.HandlerMiddleware{func(h message.HandlerFunc) message.HandlerFunc {
			return func(msg *message.Message) ([]*message.Message, error) {
				r.tries.Add(name)
				return h(msg)
			}
		}}
	}
	stop := r.start(consumer.Config{
		Middleware: counting("inner"), OuterMiddleware: counting("outer"), Dedup: dedup.MiddlewareConfig{Key: dedup.KeyFromPayload},
	}, r.effect)
	r.send(testenv.Orders(3, 1)...)
	r.finish(stop, 1, 3)
	assert.Equal(t, 1, r.tries.Count("inner"))
	assert.GreaterOrEqual(t, r.tries.Count("outer"), 3)
}

func TestTLSAndSeveralAddresses(t *testing.T) {
	r := newRig(t, dedup.Config{})
	stop := r.start(consumer.Config{
		URL: "amqps://guest:guest@" + testenv.Addr(t), URLs: []string{"amqps://guest:guest@" + tlsAddr}, TLS: tlsClient, RetryDelays: quickly,
	}, func(msg *message.Message) error {
		if r.tries.Add(msg.UUID) == 1 {
			return errBoom
		}
		return r.effect(msg)
	})
	r.send(testenv.Orders(3, 2)...)
	r.finish(stop, 3, 6)
}

func TestBadSettingsAreNamed(t *testing.T) {
	r := newRig(t, dedup.Config{})
	guard, url := r.Guard.Guard, broker().URL()
	for want, config := range map[string]consumer.Config{
		"Guard is required":  {URL: url},
		"URL is required":    {Guard: guard},
		"URL 1 is not":       {Guard: guard, URL: "amqp://user:hunter2%@localhost"},
		"URL 2 is not":       {Guard: guard, URL: url, URLs: []string{"amqp://localhost:1/hunter2@localhost"}},
		"percent-encode":     {Guard: guard, URL: "amqp://user:a@hunter2/b@localhost"},
		"amqps://":           {Guard: guard, URL: url, TLS: tlsClient},
		"Concurrency is -1":  {Guard: guard, URL: url, Concurrency: -1},
		"Prefetch is 100000": {Guard: guard, URL: url, Prefetch: 100000},
		"RetryDelays holds":  {Guard: guard, URL: url, RetryDelays: []time.Duration{5}},
	} {
		_, err := consumer.New(config)
		require.ErrorContains(t, err, want)
		assert.NotContains(t, err.Error(), "hunter2")
	}
	for want, queues := range map[string][]string{
		"no handler": nil, "name is empty": {""}, "two handlers": {"q", "q"}, "may have 239 bytes": {strings.Repeat("q", 240)},
	} {
		c := r.consumer(consumer.Config{})
		for _, queue := range queues {
			c.Handle(queue, r.effect)
		}
		require.ErrorContains(t, c.Run(t.Context()), want)
	}
	_, err := consumer.NewSubscriber(consumer.Config{URL: url, Guard: guard})
	require.ErrorContains(t, err, "add them to your router")
}

func TestRefusalsEndRunAndShowNoPassword(t *testing.T) {
	r := newRig(t, dedup.Config{})
	run := func(password, queue string) error {
		c := r.consumer(consumer.Config{URL: "amqp://limited:" + password + "@" + broker().Addr, Ordered: true})
		c.Handle(queue, r.effect)
		err := c.Run(t.Context())
		assert.NotContains(t, fmt.Sprint(err, r.Log), password)
		return err
	}
	broker().Ctl("add_user", "limited", "hunter2")
	broker().Ctl("set_permissions", "limited", "^existing", "^$", "^existing_readable")
	broker().Declare(t, "existing_readable", nil)
	broker().Declare(t, "existing_readable.dead", nil)
	require.ErrorContains(t, run("hunter3", "q"), "username or password")
	require.ErrorContains(t, run("hunter2", "forbidden"), `declare queue "forbidden.dead"`)
	require.ErrorContains(t, run("hunter2", "existing_readable"), "write permission on amq.default")
}
