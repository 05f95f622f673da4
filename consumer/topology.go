package consumer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	wamqp "github.com/ThreeDotsLabs/watermill-amqp/v2/pkg/amqp"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/watermilldedup/watermill-dedup/internal/policy"
	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
	"github.com/watermilldedup/watermill-dedup/internal/usercode"
)

var errVanished = errors.New("the queue has been deleted, and with it the bindings that someone else made; " +
	"it is consumed again once they declare it, or give it Bindings to have it declared here")

// topology is a queue and the helper queues that serve it:
//
//	<queue>                    what producers send
//	<queue>.dedup.wait.<delay> holds copies for that long, then moves them on to
//	<queue>.dedup.due          copies that are due; consumed beside <queue>
//	<queue>.dedup.suspect      copies that keep coming back unacked; consumed one by one
//	<queue>.dead               parked messages
//
// Due copies have a queue of their own so that they neither wait behind a
// backlog nor reach other consumers of <queue>. An ordered queue has more, which
// are in partitions.go.
type topology struct {
	rabbit.Queues
	topic      string
	stock      *wamqp.Config
	bindings   []Binding
	needed     []time.Duration // the waits that the schedule needs
	ordered    bool            // by key, or as a whole
	byKey      bool
	partitions int

	// The first declare that succeeds corrects these from what the broker has.
	main        declaration
	mainUnknown bool            // main is only a guess
	hasHelpers  bool            // there is more than the dead queue
	elects      bool            // the replicas choose one to consume the queue
	waits       []time.Duration // sorted
	declared    bool
	// hasDead is unset for a temporary queue until a message is parked. Its dead
	// queue must not expire, so an unused one would stay for ever.
	hasDead atomic.Bool
}

func newTopology(config Config, q Queue) (*topology, error) {
	t := &topology{Queues: rabbit.Queues(q.Name), topic: q.Name, stock: config.Topology, bindings: q.Bindings, hasHelpers: true, partitions: q.Partitions}
	t.byKey = q.OrderBy != nil
	t.ordered = config.Ordered || t.byKey
	t.elects = t.ordered
	if t.stock != nil {
		t.Queues = rabbit.Queues(t.stock.Queue.GenerateName(q.Name))
	}
	t.main = t.mainDeclaration(q)
	t.needed = []time.Duration{policy.ShortestWait}
	if !t.ordered {
		t.needed = append(t.needed, config.RetryDelays...)
	}
	long := slices.DeleteFunc(policy.LongWaits(), func(wait time.Duration) bool { return len(t.Delay(wait)) > rabbit.MaxName })
	t.waits = slices.Compact(slices.Sorted(slices.Values(slices.Concat(t.needed, long))))
	return t, cmp.Or(config.validate(), q.validate(), t.validate(config))
}

func (t *topology) name() string { return string(t.Queues) }

func (t *topology) mainDeclaration(q Queue) declaration {
	if t.stock != nil {
		queue := t.stock.Queue
		return declaration{t.name(), rabbit.Shape{Durable: queue.Durable, AutoDelete: queue.AutoDelete, Exclusive: queue.Exclusive, Args: queue.Arguments}}
	}
	main := declaration{t.name(), rabbit.Shape{Durable: true, Args: q.Arguments}}
	if q.Arguments == nil {
		main.Args = t.Arguments(t.ordered)
	}
	return main
}

func (t *topology) validate(config Config) error {
	var held time.Duration
	for _, delay := range config.RetryDelays {
		held += delay
	}
	if t.ordered && held > policy.MaxWaitInPlace {
		return fmt.Errorf("an ordered queue retries in place, so RetryDelays may add up to %v, within the broker's consumer timeout", policy.MaxWaitInPlace)
	}
	if t.name() == "" {
		return errors.New("its name is empty")
	}
	longest := len(t.Suspect())
	for _, wait := range t.needed {
		longest = max(longest, len(t.Delay(wait)))
	}
	for _, name := range t.orderNames() {
		longest = max(longest, len(name))
	}
	if longest > rabbit.MaxName {
		return fmt.Errorf("its name may have %d bytes, to leave room for those of its retry queues", rabbit.MaxName-longest+len(t.name()))
	}
	for _, b := range t.bindings {
		if b.Exchange == "" || max(len(b.Exchange), len(b.Key)) > rabbit.MaxName {
			return fmt.Errorf("a binding needs an Exchange, and that and its Key may have %d bytes", rabbit.MaxName)
		}
	}
	return t.main.Args.Validate()
}

// helperNames returns the queues that serve the main one.
func (t *topology) helperNames() []string {
	names := []string{t.Dead()}
	if t.hasHelpers {
		names = append(names, t.Due(), t.Suspect())
		for _, wait := range t.waits {
			names = append(names, t.Delay(wait))
		}
	}
	return names
}

// waitOf returns the delay of a wait queue, or zero for any other.
func (t *topology) waitOf(name string) time.Duration { return t.DelayOf(name) }

// helper returns the declaration of a helper queue.
func (t *topology) helper(name string) declaration {
	return declaration{name, t.Helper(name, t.main.Shape)}
}

// declare declares whatever is missing. Calls do not overlap.
func (t *topology) declare(ctx context.Context, conn *rabbit.Conn, log *slog.Logger) error {
	exists, err := t.main.find(ctx, conn)
	if err == nil && !t.declared {
		err = t.inspect(ctx, conn, exists)
	}
	if err != nil {
		return err
	}
	if !exists && t.declared && t.stock == nil {
		if len(t.bindings) == 0 && (t.main.temporary() || !t.main.Durable) {
			return errVanished
		}
		log.Warn("consumer: the queue has been deleted; declaring it again, with only the bindings that are set here")
	}
	if err := t.declareHelpers(ctx, conn, log); err != nil {
		return err
	}
	if err := t.declareOrder(ctx, conn, log); err != nil {
		return err
	}
	if t.stock != nil {
		err = t.buildStock(ctx, conn, exists, log)
	} else if !exists {
		err = t.main.ensure(ctx, conn)
	}
	if err == nil {
		err = t.bind(ctx, conn)
	}
	if err == nil && !t.declared {
		t.declared = true
	}
	return err
}

// inspect learns what kind of queue there is to consume.
func (t *topology) inspect(ctx context.Context, conn *rabbit.Conn, exists bool) (err error) {
	if exists && t.stock == nil {
		var known bool
		t.main.Shape, known, err = t.main.Learn(ctx, conn, t.name())
		t.mainUnknown = !known
	}
	switch {
	case err != nil:
		return err
	case t.main.Args["x-queue-type"] == "stream":
		return errStream
	case t.mainUnknown:
		err = refuseStream(ctx, conn, t.name())
	}
	return err
}

func (t *topology) declareHelpers(ctx context.Context, conn *rabbit.Conn, log *slog.Logger) error {
	for _, name := range t.helperNames() {
		if name == t.Dead() && t.main.temporary() {
			exists, err := t.helper(name).find(ctx, conn)
			if err != nil {
				return err
			}
			t.hasDead.Store(exists)
			continue
		}
		err := t.ensureHelper(ctx, conn, name)
		wait := t.waitOf(name)
		switch {
		case rabbit.HasCode(err, amqp.AccessRefused) && !t.declared && wait > 0 && !slices.Contains(t.needed, wait):
			log.Warn("consumer: a wait queue is missing and may not be declared; long delays will take more hops", "missing", name)
			t.waits = slices.DeleteFunc(t.waits, func(other time.Duration) bool { return other == wait })
		case name != t.Dead() && t.canDoWithout(err):
			log.Warn("consumer: a helper queue is missing and may not be declared; delayed messages will be parked", "missing", name)
			t.hasHelpers = false
			return nil
		case err != nil:
			return err
		}
	}
	return nil
}

func (t *topology) ensureHelper(ctx context.Context, conn *rabbit.Conn, name string) error {
	err := t.helper(name).ensure(ctx, conn)
	if err == nil && name == t.Dead() {
		t.hasDead.Store(true)
	}
	return err
}

func (t *topology) buildStock(ctx context.Context, conn *rabbit.Conn, exists bool, log *slog.Logger) error {
	err := conn.WithChannel(ctx, func(ch *amqp.Channel) error {
		return usercode.Call(func() error {
			return t.stock.TopologyBuilder.BuildTopology(ch, t.name(), t.stock.Exchange.GenerateName(t.topic), *t.stock, watermill.NopLogger{})
		})
	})
	if exists && rabbit.HasCode(err, amqp.AccessRefused) {
		log.Warn("consumer: the user may not build Config.Topology; using the queue as it is", "error", err)
		return nil
	} else if err != nil {
		return fmt.Errorf("build Config.Topology: %w", err)
	}
	return nil
}

func (b Binding) kind() string { return cmp.Or(b.Kind, amqp.ExchangeTopic) }

func (t *topology) bind(ctx context.Context, conn *rabbit.Conn) error {
	for _, b := range t.bindings {
		err := conn.WithChannel(ctx, func(ch *amqp.Channel) error {
			return ch.ExchangeDeclarePassive(b.Exchange, b.kind(), true, false, false, false, nil)
		})
		if rabbit.HasCode(err, amqp.NotFound) {
			err = conn.WithChannel(ctx, func(ch *amqp.Channel) error {
				return ch.ExchangeDeclare(b.Exchange, b.kind(), true, false, false, false, nil)
			})
		}
		if err == nil {
			err = conn.WithChannel(ctx, func(ch *amqp.Channel) error { return ch.QueueBind(t.name(), b.Key, b.Exchange, false, b.Arguments) })
		}
		if err != nil {
			return fmt.Errorf("bind to exchange %q: %w", b.Exchange, err)
		}
	}
	return nil
}
