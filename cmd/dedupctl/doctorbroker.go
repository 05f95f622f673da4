package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"al.essio.dev/pkg/shellescape"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/watermilldedup/watermill-dedup/internal/policy"
	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
)

// ampleDeliveryLimit is more than killed commands and tools that look by requeueing will spend.
const ampleDeliveryLimit = 1000

// decisiveArguments are those that decide what becomes of a helper's messages.
// Others, such as where its replicas are, are the operator's business.
var decisiveArguments = []string{
	"x-queue-type", "x-message-ttl", "x-expires", "x-max-length", "x-max-length-bytes", "x-overflow", "x-delivery-limit",
	"x-dead-letter-exchange", "x-dead-letter-routing-key", "x-dead-letter-strategy", "x-single-active-consumer",
}

func (c *doctor) checkBroker(ctx context.Context, dialer *rabbit.Dialer, api *management, r *report) {
	conn, err := dialer.Dial(ctx)
	if !r.attempt("RabbitMQ connection", err, "Check --amqp: the address, the virtual host, the user and the password.") {
		return
	}
	defer conn.Shut()
	version := rabbit.Text(conn.Properties["version"])
	r.check("RabbitMQ version", atLeast(version, 3, 10), version, "Upgrade to RabbitMQ 3.10 or later.")
	if len(c.Queues) == 0 {
		r.skip("queues and policies", "name the queues to check")
		return
	}

	var host *virtualHost
	if api == nil {
		r.skip("policies", "AMQP cannot see them; give --management")
	} else {
		host, err = api.read(ctx, dialer.Vhost())
		r.attempt("RabbitMQ management", err, "Check --management: the address, the password, and that the user has the policymaker tag and access to the virtual host.")
	}
	queues := slices.Compact(slices.Sorted(slices.Values(c.Queues)))
	for _, q := range queues {
		exam := queueExam{doctor: c, conn: conn, host: host, report: r, queue: q}
		if err := exam.run(ctx); err != nil {
			r.attempt("queue "+string(q), err, "Read the broker's log, and run doctor again.")
		}
	}
	if host != nil {
		host.checkPolicies(queues, r)
	}
	sender := rabbit.NewSender(dialer, serverTimeout)
	defer sender.Close(0)
	err = sender.Probe()
	fix := "Look for a memory or disk alarm: the broker takes no messages, so none can be retried or parked."
	if rabbit.HasCode(err, amqp.AccessRefused) {
		fix = "Give the user the write right on amq.default: without it no message can be retried or parked."
	}
	r.attempt("right to make copies", err, fix)
}

// queueExam checks one queue and its helpers, without getting or consuming from any.
type queueExam struct {
	*doctor
	conn   *rabbit.Conn
	host   *virtualHost // It is nil without the management plugin.
	report *report
	queue  rabbit.Queues

	found     map[string]amqp.Queue // the helpers that exist
	main      rabbit.Shape
	mainKnown bool
}

func (e *queueExam) run(ctx context.Context) error {
	name := string(e.queue)
	if err := refuseDeadName(e.conn, e.queue); err != nil {
		e.report.attempt("queue "+name, err, "Name the queue that is consumed: its dead queue is checked with it.")
		return nil
	}
	state, err := inspectQueue(e.conn, name)
	switch {
	case rabbit.HasCode(err, amqp.NotFound):
		e.report.attempt("queue "+name, err, "Check its name. A consumer declares it when it starts.")
		return nil
	case rabbit.HasCode(err, amqp.ResourceLocked):
		e.report.check("queue "+name, true, "exclusive to its consumer", "")
		e.main, e.mainKnown = rabbit.Shape{Exclusive: true}, true
	case err != nil:
		return err
	default:
		e.report.check("queue "+name, state.Consumers > 0, fmt.Sprintf("%d consumers, %d messages ready", state.Consumers, state.Messages), "Start a consumer.")
		e.main, e.mainKnown, err = e.shapeOf(ctx, name, rabbit.Shape{Durable: true, Args: e.queue.Arguments(false)})
		if err != nil {
			return err
		}
	}
	if e.main.Args["x-queue-type"] == "stream" {
		e.report.check("type of "+name, false, "a stream", "Use a classic or quorum queue: the consumer refuses a stream.")
		return nil
	}
	if err := e.findHelpers(); err != nil {
		return err
	}
	e.checkPresence()
	e.checkDepths()
	return cmp.Or(e.checkShapes(ctx), e.checkReadRight())
}

// shapeOf returns how a queue that exists was declared, and whether it could find out.
func (e *queueExam) shapeOf(ctx context.Context, name string, guess rabbit.Shape) (rabbit.Shape, bool, error) {
	if e.host != nil {
		listed, known := e.host.queues[name]
		return listed.shape(), known, nil
	}
	ctx, cancel := context.WithTimeout(ctx, serverTimeout)
	defer cancel()
	return guess.Learn(ctx, e.conn, name)
}

// findHelpers looks for every name that a helper is likely to have, as AMQP cannot list queues.
func (e *queueExam) findHelpers() (failure error) {
	q := e.queue
	e.found = map[string]amqp.Queue{}
	find := func(name string) bool {
		if failure != nil || len(name) > rabbit.MaxName {
			return false
		}
		state, err := inspectQueue(e.conn, name)
		if err == nil {
			e.found[name] = state
		} else if !rabbit.HasCode(err, amqp.NotFound, amqp.AccessRefused) {
			failure = err
		}
		return err == nil
	}
	for _, name := range []string{q.Dead(), q.Due(), q.Suspect(), q.Active(), q.Layout(), q.Sorting(), q.Partition(0)} {
		find(name)
	}
	for _, delay := range likelyDelays(e.Delay) {
		find(q.Delay(delay))
	}
	if e.has(q.Layout()) || e.has(q.Partition(0)) {
		for n := 1; n <= rabbit.MaxPartitions; n++ {
			find(q.Partition(n - 1))
			find(q.Sharing(n))
			find(q.Wanting(n))
		}
	}
	if e.host != nil {
		for _, name := range e.host.helpersOf(q) {
			if !e.has(name) {
				find(name)
			}
		}
	}
	return failure
}

func (e *queueExam) has(name string) bool {
	_, exists := e.found[name]
	return exists
}

func (e *queueExam) checkPresence() {
	q := e.queue
	needed := []string{q.Due(), q.Suspect(), q.Delay(policy.ShortestWait)}
	if !e.main.Temporary() { // A temporary queue gets its dead queue when a message is parked.
		needed = append(needed, q.Dead())
	}
	if !e.has(q.Active()) { // An ordered queue retries in place.
		for _, delay := range e.Delay {
			needed = append(needed, q.Delay(delay))
		}
	}
	for n := 1; n <= rabbit.MaxPartitions; n++ {
		if n == e.Partitions || e.found[q.Sharing(n)].Consumers > 0 {
			needed = append(needed, q.Active(), q.Layout(), q.Sorting(), q.Sharing(n), q.Wanting(n))
			for i := range n {
				needed = append(needed, q.Partition(i))
			}
		}
	}
	slices.Sort(needed)
	missing := slices.DeleteFunc(slices.Compact(needed), e.has)
	found := fmt.Sprintf("%d found", len(e.found))
	if len(missing) > 0 {
		found = "missing: " + strings.Join(missing, ", ")
	}
	e.report.check("helpers of "+string(q), len(missing) == 0, found, "Start a consumer whose user may declare them, or import its Definitions.")
}

func (e *queueExam) checkDepths() {
	for _, name := range slices.Sorted(maps.Keys(e.found)) {
		switch state := e.found[name]; {
		case name == e.queue.Dead():
			e.report.check("queue "+name, state.Messages == 0, fmt.Sprintf("%d parked", state.Messages),
				"See why with dedupctl dead summary "+shellescape.Quote(string(e.queue))+", and follow docs/dead-letters.md.")
		case e.queue.IsPartition(name) && state.Messages > 0 && state.Consumers == 0:
			e.report.check("queue "+name, false, fmt.Sprintf("no consumer, %d messages ready", state.Messages), "Start or resume a consumer.")
		}
	}
}

func (e *queueExam) checkShapes(ctx context.Context) error {
	var right, unseen int
	for _, name := range slices.Sorted(maps.Keys(e.found)) {
		want := e.queue.Helper(name, e.main)
		got, known, err := e.shapeOf(ctx, name, want)
		if err != nil {
			return err
		}
		switch wrong := differences(got, want, e.freeArguments(name, got)); {
		case !known:
			unseen++
		case len(wrong) == 0:
			right++
		default:
			e.report.check("arguments of "+name, false, strings.Join(wrong, "; "),
				"Stop the consumers, move out any messages that it holds, and delete it. Then start them, or import their Definitions.")
		}
	}
	what := "arguments of the helpers of " + string(e.queue)
	if right > 0 {
		e.report.check(what, true, fmt.Sprintf("%d of %d are right", right, len(e.found)), "")
	}
	if unseen > 0 {
		e.report.skip(what, fmt.Sprintf("%d cannot be read, for want of the configure right or as their names are very long; give --management", unseen))
	}
	return nil
}

// freeArguments returns those of a helper that may differ from ours without harm.
func (e *queueExam) freeArguments(name string, got rabbit.Shape) []string {
	kind := cmp.Or(rabbit.Text(got.Args["x-queue-type"]), "classic")
	switch {
	// Many queues had a dead queue before they had this consumer.
	case name == e.queue.Dead() && (kind == "classic" || kind == "quorum" && got.DeliveryLimit() >= ampleDeliveryLimit):
		return []string{"x-queue-type", "x-delivery-limit"}
	// How long a temporary queue's helpers last is no matter of safety.
	case name != e.queue.Dead() && (e.main.Temporary() || !e.mainKnown):
		return []string{"x-expires"}
	}
	return nil
}

func differences(got, want rabbit.Shape, free []string) (wrong []string) {
	if !got.Durable || got.AutoDelete {
		wrong = append(wrong, "it is transient or auto-delete")
	}
	show := func(value any) string {
		if value == nil {
			return "unset"
		}
		return `"` + rabbit.Text(value) + `"`
	}
	for _, name := range decisiveArguments {
		has, needs := show(got.Args[name]), show(want.Args[name])
		if has != needs && !slices.Contains(free, name) {
			wrong = append(wrong, fmt.Sprintf("%s is %s, and must be %s", name, has, needs))
		}
	}
	return wrong
}

// checkReadRight asks to consume with a priority that is no number. The broker checks
// the right first and then refuses the argument, so there never is a consumer.
func (e *queueExam) checkReadRight() error {
	var refused []string
	for _, name := range append([]string{string(e.queue)}, slices.Sorted(maps.Keys(e.found))...) {
		err := request(e.conn, func(ch *amqp.Channel) error {
			_, err := ch.Consume(name, "", false, false, false, false, amqp.Table{"x-priority": "none"})
			return err
		})
		if rabbit.HasCode(err, amqp.AccessRefused) {
			refused = append(refused, name)
		} else if !rabbit.HasCode(err, amqp.PreconditionFailed, amqp.ResourceLocked, amqp.NotFound) {
			return err
		}
	}
	var err error
	if len(refused) > 0 {
		err = errors.New("refused on " + strings.Join(refused, ", "))
	}
	e.report.attempt("right to read "+string(e.queue), err, "Give the user the read right on the queue and all its helpers.")
	return nil
}
