package consumer_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	wamqp "github.com/ThreeDotsLabs/watermill-amqp/v2/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/consumer"
	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/redisstore"
	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

func (r *rig) awaitHealth(c *consumer.Consumer, want error) {
	r.t.Helper()
	testenv.Await(r.t, time.Minute, fmt.Sprint("the health ", want), func() error {
		err := c.Health()
		if !errors.Is(err, want) {
			return fmt.Errorf("it is %w", err)
		}
		if err != nil {
			assert.ErrorContains(r.t, err, strconv.Quote(r.queue))
		}
		return nil
	})
}

func TestHealthNamesTheQueueAndTheCause(t *testing.T) {
	r := newRig(t, dedup.Config{})
	link, store := testenv.StartProxy(t, broker().Addr), testenv.StartProxy(t, redisServer().Addr)
	r.Guard = testenv.NewGuard(t, redisstore.New(testenv.RedisClient(t, store.Addr), redisstore.Config{}), dedup.Config{})
	broker().Declare(t, r.queue+".dead", amqp.Table{"x-max-length": 0, "x-overflow": "reject-publish"})
	var down atomic.Bool
	c := r.consumer(consumer.Config{URL: testenv.AMQPURL(link.Addr)})
	c.Handle(r.queue, func(msg *message.Message) error {
		switch {
		case msg.UUID == "hopeless":
			return dedup.Permanent(errBoom)
		case down.Load():
			return errBoom
		}
		return nil
	})
	require.ErrorIs(t, c.Health(), consumer.ErrDisconnected)
	stop := testenv.Start(t, c)
	require.NoError(t, c.Health())

	for proxy, want := range map[*testenv.Proxy]error{link: consumer.ErrDisconnected, store: dedup.ErrUnavailable} {
		proxy.Down.Store(true)
		proxy.Cut()
		r.awaitHealth(c, want)
		proxy.Down.Store(false)
		r.awaitHealth(c, nil)
	}

	down.Store(true)
	r.send(testenv.Orders(50, 1)...)
	r.awaitHealth(c, consumer.ErrOutage)
	down.Store(false)
	r.awaitHealth(c, nil)

	r.send(amqp.Publishing{MessageId: "hopeless"})
	r.awaitHealth(c, consumer.ErrCopiesBlocked)
	_, err := broker().Channel(t).QueueDelete(r.queue+".dead", false, false, false)
	require.NoError(t, err)
	r.awaitHealth(c, nil)

	require.NoError(t, stop())
	require.ErrorIs(t, c.Health(), consumer.ErrDisconnected)
}

// The queue allows three returns and the consumer no retries.
func TestPausingHoldsNothingAndSpendsNothing(t *testing.T) {
	r := newRig(t, dedup.Config{})
	broker().Declare(t, r.queue, amqp.Table{"x-queue-type": "quorum", "x-delivery-limit": 3})
	const orders = 400
	r.send(testenv.Orders(orders, 1)...)
	c := r.consumer(consumer.Config{Concurrency: 4, RetryDelays: []time.Duration{}})
	c.Handle(r.queue, func(msg *message.Message) error {
		time.Sleep(30 * time.Millisecond)
		return r.effect(msg)
	})
	require.ErrorContains(t, c.Pause("unknown"), `"unknown" has no handler`)
	require.NoError(t, c.Pause(r.queue))
	stop := testenv.Start(t, c)

	for range 22 {
		require.NoError(t, c.Pause(r.queue))
		require.NoError(t, c.Pause(r.queue))
		require.NoError(t, c.Health())
		testenv.Await(t, time.Minute, "every message to be in the broker", func() error {
			// A handler that has not finished makes the sum too small.
			if held := orders - r.ledger.Keys() - broker().Depth(t, r.queue, r.queue+".dedup.due", r.queue+".dedup.suspect"); held != 0 {
				return fmt.Errorf("%d are held", held)
			}
			return nil
		})
		handled := r.ledger.Keys()
		time.Sleep(50 * time.Millisecond)
		require.Equal(t, handled, r.ledger.Keys())
		require.NoError(t, c.Resume(r.queue))
		require.NoError(t, c.Resume(r.queue))
		r.ledger.AwaitKeys(t, min(handled+6, orders))
	}
	r.finish(stop, orders, orders)
}

func TestPausedQueueOutlivesAPolicyWithExpires(t *testing.T) {
	r := newRig(t, dedup.Config{})
	broker().Ctl("set_policy", r.queue, "^"+r.queue, `{"expires":30000}`, "--apply-to", "queues")
	c := r.consumer(consumer.Config{})
	c.Handle(r.queue, r.effect)
	stop := testenv.Start(t, c)
	require.NoError(t, c.Pause(r.queue))
	r.send(testenv.Orders(10, 1)...)
	time.Sleep(45 * time.Second)
	require.Zero(t, r.ledger.Keys())
	require.NoError(t, c.Resume(r.queue))
	r.finish(stop, 10, 10)
}

func TestPausingAnOrderedQueueKeepsItsOrder(t *testing.T) {
	r := newRig(t, dedup.Config{})
	c := r.consumer(consumer.Config{Ordered: true})
	var seen []int
	c.Handle(r.queue, func(msg *message.Message) error {
		n, _ := strconv.Atoi(msg.UUID)
		seen = append(seen, n)
		if n%3 == 0 {
			assert.NoError(t, errors.Join(c.Pause(r.queue), c.Resume(r.queue)))
			time.Sleep(50 * time.Millisecond)
		}
		return r.effect(msg)
	})
	stop := testenv.Start(t, c)
	r.send(testenv.Orders(20, 1)...)
	r.finish(stop, 20, 20)
	assert.True(t, slices.IsSorted(seen), seen)
}

func TestProcessThatStartsPausedCountsCrashes(t *testing.T) {
	r := newRig(t, dedup.Config{})
	c := r.consumer(consumer.Config{})
	c.Handle(r.queue, r.effect)
	require.NoError(t, c.Pause(r.queue))
	require.NoError(t, r.start(consumer.Config{}, r.effect)())
	broker().Publish(t, r.queue+".dedup.suspect", amqp.Publishing{MessageId: "a", Headers: amqp.Table{"x-dedup-attempts": "0", "x-dedup-returns": "5", "x-dedup-crashes": "3"}})
	d, _, err := broker().Channel(t).Get(r.queue+".dedup.suspect", false)
	require.NoError(t, err)
	require.NoError(t, d.Nack(false, true))
	testenv.Start(t, c)
	time.Sleep(time.Second) // Meanwhile it is copied on, to renew its queue.
	require.NoError(t, c.Resume(r.queue))
	r.Events.Await(t, 1, dedup.DeadLettered, dedup.Handled)
	assert.Zero(t, r.ledger.Keys())
}

func TestReplayedMessageKeepsItsRoute(t *testing.T) {
	r := newRig(t, dedup.Config{})
	stop := r.start(consumer.Config{}, func(msg *message.Message) error {
		d := consumer.DeliveryOf(msg)
		assert.Equal(t, []any{"shop", "order.paid", 1}, []any{d.Exchange, d.RoutingKey, d.Attempt})
		return r.effect(msg)
	})
	parked := rabbit.Copy(&amqp.Delivery{MessageId: "a", Exchange: "shop", RoutingKey: "order.paid"}, rabbit.History{Attempts: 5}, "")
	r.send(rabbit.FreshCopy(&amqp.Delivery{MessageId: "a", Headers: parked.Headers}, r.queue).Publishing)
	r.finish(stop, 1, 1)
}

func TestRateLimitIsForOneQueue(t *testing.T) {
	r := newRig(t, dedup.Config{})
	c := r.consumer(consumer.Config{})
	c.HandleQueue(consumer.Queue{Name: r.queue, RateLimit: 20}, r.effect)
	c.HandleQueue(consumer.Queue{Name: r.queue + "_slow", RateLimit: 0.001}, func(msg *message.Message) error {
		r.tries.Add(msg.UUID)
		return nil
	})
	stop, start := testenv.Start(t, c), time.Now()
	broker().Publish(t, r.queue+"_slow", testenv.Orders(100, 1)...)
	r.send(testenv.Orders(61, 1)...)
	r.ledger.AwaitKeys(t, 61)
	assert.GreaterOrEqual(t, time.Since(start), 3*time.Second)
	assert.Equal(t, 1, r.tries.Keys())
	assert.GreaterOrEqual(t, broker().Depth(t, r.queue+"_slow"), 98, "what is in hand must beat the consumer timeout")
	require.NoError(t, stop())
}

func TestDeliveryIsTheSameOnARetryAndWhenParked(t *testing.T) {
	r := newRig(t, dedup.Config{})
	deliveries := make(chan consumer.Delivery, 4)
	c := r.consumer(consumer.Config{OnParked: func(msg *message.Message, reason error) {
		assert.ErrorIs(t, reason, errBoom)
		assert.Equal(t, "body", string(msg.Payload))
		deliveries <- consumer.DeliveryOf(msg)
		panic("it must not matter")
	}})
	c.HandleQueue(consumer.Queue{Name: r.queue, RetryDelays: quickly, Bindings: []consumer.Binding{{Exchange: r.queue, Key: "#"}}}, func(msg *message.Message) error {
		deliveries <- consumer.DeliveryOf(msg)
		return errBoom
	})
	stop := testenv.Start(t, c)
	require.NoError(t, broker().Channel(t).Publish(r.queue, "order.paid", false, false, amqp.Publishing{
		MessageId: "a", Body: []byte("body"), Type: "t", CorrelationId: "c", ReplyTo: "r", ContentType: "text/plain", ContentEncoding: "identity",
		AppId: "app", UserId: "guest", Expiration: "600000", Priority: 2, Timestamp: time.Unix(1e9, 0),
	}))
	for _, attempt := range []int{1, 2, 3, 3} {
		assert.Equal(t, consumer.Delivery{
			Queue: r.queue, Exchange: r.queue, RoutingKey: "order.paid", Attempt: attempt,
			MessageID: "a", Type: "t", CorrelationID: "c", ReplyTo: "r", ContentType: "text/plain", ContentEncoding: "identity",
			AppID: "app", UserID: "guest", Expiration: "600000", Priority: 2, Timestamp: time.Unix(1e9, 0),
		}, <-deliveries)
	}
	require.NoError(t, stop())
	assert.Equal(t, []int{0, 1}, []int{broker().Depth(t, r.queue+".dedup.due"), broker().Depth(t, r.queue+".dead")})
	assert.Zero(t, consumer.DeliveryOf(message.NewMessage("", nil)))
}

func TestCredentialsAreFetchedAtEachConnect(t *testing.T) {
	r := newRig(t, dedup.Config{})
	broker().Ctl("add_user", r.queue, "first")
	broker().Ctl("set_permissions", r.queue, ".*", ".*", ".*")
	var password atomic.Pointer[string]
	password.Store(new("first"))
	link := testenv.StartProxy(t, broker().Addr)
	c := r.consumer(consumer.Config{
		URL: "amqp://" + link.Addr, ConnectionName: "billing",
		Credentials: func(context.Context) (string, string, error) { return r.queue, *password.Load(), nil },
	})
	c.Handle(r.queue, r.effect)
	stop := testenv.Start(t, c)
	assert.Contains(t, broker().Ctl("list_connections", "client_properties"), "billing "+r.queue)

	broker().Ctl("change_password", r.queue, "second")
	link.Cut()
	r.awaitHealth(c, consumer.ErrLoginRefused)
	password.Store(new("second"))
	r.send(testenv.Orders(1, 1)...)
	r.finish(stop, 1, 1)
}

// The permissions are those in docs/queues.md.
func TestDocumentedPermissionsAreEnough(t *testing.T) {
	page, err := os.ReadFile(filepath.Join(testenv.Root(), "docs", "queues.md"))
	require.NoError(t, err)
	commands := regexp.MustCompile(`set_permissions billing '(.*)' '(.*)' '(.*)'`).FindAllStringSubmatch(string(page), -1)
	require.Len(t, commands, 2)
	t.Run("queues managed outside", func(t *testing.T) { runWithPermissions(t, commands[0][1:], true) })
	t.Run("the user declares them", func(t *testing.T) { runWithPermissions(t, commands[1][1:], false) })
}

func runWithPermissions(t *testing.T, permissions []string, imported bool) {
	r := newRig(t, dedup.Config{})
	broker().Ctl("add_vhost", r.queue)
	broker().Ctl("add_user", r.queue, "p")
	broker().Ctl("set_permissions", "-p", r.queue, "guest", ".*", ".*", ".*")
	broker().Ctl(append([]string{"set_permissions", "-p", r.queue, r.queue}, permissions...)...)

	c := r.consumer(consumer.Config{URL: fmt.Sprintf("amqp://%s:p@%s/%[1]s", r.queue, broker().Addr), RetryDelays: quickly})
	c.HandleQueue(consumer.Queue{Name: "orders", Bindings: []consumer.Binding{{Exchange: "shop", Key: "order.*"}}}, func(msg *message.Message) error {
		if r.tries.Add(msg.UUID) == 1 || msg.UUID == "1" {
			return errBoom
		}
		return r.effect(msg)
	})
	if imported {
		r.importDefinitions(c)
	}

	stop := testenv.Start(t, c)
	conn, err := amqp.Dial(broker().URL() + r.queue)
	require.NoError(t, err)
	defer conn.Close()
	ch, err := conn.Channel()
	require.NoError(t, err)
	for _, order := range testenv.Orders(2, 1) {
		require.NoError(t, ch.Publish("shop", "order.paid", false, false, order))
	}
	r.Events.Await(t, 2, dedup.Handled, dedup.DeadLettered)
	time.Sleep(11 * time.Second) // for a round of renewals
	require.NoError(t, c.Health())
	require.NoError(t, stop())
	assert.NotRegexp(t, "REFUSED|cannot|missing", r.Log.String())
}

func (r *rig) importDefinitions(c *consumer.Consumer) {
	t := r.t
	definitions, err := c.Definitions()
	require.NoError(t, err)
	file := filepath.Join(t.TempDir(), "definitions.json")
	require.NoError(t, os.WriteFile(file, definitions, 0o600))
	broker().Ctl("import_definitions", file)
	testenv.Await(t, time.Minute, "the import", func() error {
		if bindings := broker().Ctl("list_bindings", "-p", r.queue); !regexp.MustCompile(`shop.*order\.\*`).MatchString(bindings) {
			return errors.New(bindings)
		}
		return nil
	})
}

func TestQueueOfOursCanBeSharedWithThoseWhoDeclareIt(t *testing.T) {
	r := newRig(t, dedup.Config{})
	c := r.consumer(consumer.Config{Dedup: dedup.MiddlewareConfig{Key: dedup.KeyFromPayload}})
	c.HandleQueue(consumer.Queue{Name: r.queue, Arguments: amqp.Table{}}, func(*message.Message) error { return nil })
	testenv.Start(t, c)

	out, err := exec.CommandContext(t.Context(), testenv.Tool(t, "python3"), "testdata/celery_producer.py", broker().URL(), r.queue).CombinedOutput()
	require.NoError(t, err, "%s", out)
	r.Events.Await(t, 3, dedup.Handled, dedup.Duplicate)
	stock, err := wamqp.NewSubscriber(wamqp.NewDurableQueueConfig(broker().URL()), watermill.NopLogger{})
	require.NoError(t, err)
	defer stock.Close()
	require.NoError(t, stock.SubscribeInitialize(r.queue))
}
