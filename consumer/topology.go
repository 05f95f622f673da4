package consumer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	wamqp "github.com/ThreeDotsLabs/watermill-amqp/v2/pkg/amqp"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
)

// deferDelay is how long the broker holds a message that could not start.
const deferDelay = time.Second

// topology is a queue, its settings, and the queues that serve it:
//
//	<queue>                    what producers send
//	<queue>.dedup.wait.<delay> holds copies for that long, then moves them on to
//	<queue>.dedup.due          copies that are due; consumed beside <queue>
//	<queue>.dedup.suspect      copies that keep coming back unacked; consumed one by one
//	<queue>.dead               parked messages
//
// Due copies have a queue of their own so that they neither wait behind a
// backlog nor reach other consumers of <queue>.
type topology struct {
	rabbit.Queues
	topic       string
	stock       *wamqp.Config
	bindings    []Binding
	delays      []time.Duration
	ordered     bool
	concurrency int
	prefetch    int
}

func newTopology(config Config, q Queue) (topology, error) {
	t := topology{
		Queues: rabbit.Queues(q.Name), topic: q.Name, stock: config.Topology, bindings: q.Bindings,
		ordered: config.Ordered || q.Ordered, concurrency: cmp.Or(q.Concurrency, config.Concurrency),
	}
	if t.stock != nil {
		t.Queues = rabbit.Queues(t.stock.Queue.GenerateName(q.Name))
	}
	t.delays = slices.Compact(slices.Sorted(slices.Values(append([]time.Duration{deferDelay}, config.RetryDelays...))))
	t.prefetch = cmp.Or(config.Prefetch, min(4*t.concurrency, maxPrefetch))
	if err := t.validate(config.RetryDelays); err != nil {
		return t, fmt.Errorf("consumer: queue %.80q: %w", q.Name, err)
	}
	if t.ordered {
		t.concurrency, t.prefetch = 1, 1
	}
	return t, nil
}

func (t topology) name() string { return string(t.Queues) }

func (t topology) validate(retryDelays []time.Duration) error {
	var held time.Duration
	for _, delay := range retryDelays {
		held += delay
	}
	if t.ordered && held > maxHeldInOrder {
		return fmt.Errorf("an ordered queue retries in place, so RetryDelays may add up to %v, within the broker's consumer timeout", maxHeldInOrder)
	}
	if t.name() == "" {
		return errors.New("its name is empty")
	}
	longest := len(t.Suspect())
	for _, delay := range t.delays {
		longest = max(longest, len(t.Delay(delay)))
	}
	if longest > rabbit.MaxName {
		return fmt.Errorf("its name may have %d bytes, to leave room for those of its retry queues", rabbit.MaxName-longest+len(t.name()))
	}
	for _, b := range t.bindings {
		if b.Exchange == "" || max(len(b.Exchange), len(b.Key)) > rabbit.MaxName {
			return fmt.Errorf("a binding needs an Exchange, and that and its Key may have %d bytes", rabbit.MaxName)
		}
	}
	return validateConcurrency(t.concurrency)
}

// quorum returns the arguments of a quorum queue whose dead letters reach target
// at least once.
func quorum(target string) amqp.Table {
	return amqp.Table{
		"x-queue-type": "quorum", "x-dead-letter-exchange": "", "x-dead-letter-routing-key": target,
		"x-dead-letter-strategy": "at-least-once", "x-overflow": "reject-publish",
	}
}

// declare declares whatever is missing.
func (t topology) declare(ctx context.Context, conn *rabbit.Conn) error {
	type queue struct {
		name string
		args amqp.Table
	}
	// A parked message has nowhere further to go, so it must never hit a
	// delivery limit. RabbitMQ 3 has no value for "none".
	queues := []queue{{t.Dead(), amqp.Table{"x-queue-type": "quorum", "x-delivery-limit": int32(math.MaxInt32)}}}
	main := queue{t.name(), quorum(t.Dead())}
	if t.ordered {
		main.args["x-single-active-consumer"] = true
	} else {
		queues = append(queues, queue{t.Due(), quorum(t.Dead())}, queue{t.Suspect(), quorum(t.Dead())})
		for _, delay := range t.delays {
			args := quorum(t.Due())
			args["x-message-ttl"] = int32(delay.Milliseconds())
			queues = append(queues, queue{t.Delay(delay), args})
		}
	}
	if t.stock == nil {
		queues = append(queues, main)
	}

	for _, q := range queues {
		if err := ensure(ctx, conn, findQueue(q.name), func(ch *amqp.Channel) error {
			_, err := ch.QueueDeclare(q.name, true, false, false, false, q.args)
			return err
		}); err != nil {
			return fmt.Errorf("declare queue %q: %w", q.name, err)
		}
	}
	return t.bind(ctx, conn)
}

func (t topology) bind(ctx context.Context, conn *rabbit.Conn) error {
	if t.stock != nil {
		if err := conn.WithChannel(ctx, func(ch *amqp.Channel) error {
			return t.stock.TopologyBuilder.BuildTopology(ch, t.name(), t.stock.Exchange.GenerateName(t.topic), *t.stock, watermill.NopLogger{})
		}); err != nil {
			return fmt.Errorf("build Config.Topology: %w", err)
		}
	}
	for _, b := range t.bindings {
		exchange := wamqp.Config{Exchange: wamqp.ExchangeConfig{Type: cmp.Or(b.Kind, amqp.ExchangeTopic), Durable: true}}
		err := ensure(ctx, conn, func(ch *amqp.Channel) error {
			return ch.ExchangeDeclarePassive(b.Exchange, exchange.Exchange.Type, true, false, false, false, nil)
		}, func(ch *amqp.Channel) error {
			return wamqp.DefaultTopologyBuilder{}.ExchangeDeclare(ch, b.Exchange, exchange)
		})
		if err == nil {
			err = conn.WithChannel(ctx, func(ch *amqp.Channel) error { return ch.QueueBind(t.name(), b.Key, b.Exchange, false, b.Arguments) })
		}
		if err != nil {
			return fmt.Errorf("bind to exchange %q: %w", b.Exchange, err)
		}
	}
	return nil
}

func findQueue(name string) func(*amqp.Channel) error {
	return func(ch *amqp.Channel) error {
		_, err := ch.QueueDeclarePassive(name, true, false, false, false, nil)
		return err
	}
}

// ensure creates only what it cannot find, as declaring something that exists
// with other arguments is an error.
func ensure(ctx context.Context, conn *rabbit.Conn, find, create func(*amqp.Channel) error) error {
	err := conn.WithChannel(ctx, find)
	if rabbit.HasCode(err, amqp.NotFound) {
		err = conn.WithChannel(ctx, create)
	}
	return err
}
