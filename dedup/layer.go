package dedup

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	lru "github.com/hashicorp/golang-lru/v2"
	"golang.org/x/time/rate"

	"github.com/watermilldedup/watermill-dedup/internal/usercode"
)

// Layer is what every kind of deduplication does with a message: it names it,
// bounds its waits, reports refusals, and hands a failure back to the subscriber.
// The Guard's middleware and the inbox are each a [Gate] on a Layer. Programs
// need it only to build another.
type Layer struct {
	config LayerConfig
	// troubleSince is when messages began to be refused for want of a store.
	troubleSince atomic.Pointer[time.Time]
	advicePaces  *lru.Cache[advised, *rate.Sometimes]
}

// LayerConfig sets up a [Layer]. Its first fields are those of [Config].
type LayerConfig struct {
	Namespace              string
	Lease, Retention, Wait time.Duration
	Observer               Observer
	Logger                 *slog.Logger
	// Inherit makes a message that has passed another layer keep its scope, key
	// and payload comparison, and a longer retention, unless they are set here.
	Inherit bool
	// Closing ends waits and holds when it is closed.
	Closing <-chan struct{}
}

// Gate decides whether a message's handler runs.
type Gate interface {
	// Run runs the handler, through [Pass.Invoke], unless the pass's work is done.
	Run(pass *Pass) ([]*message.Message, error)
	// Done reports whether the pass's work is known to be done. It changes nothing.
	Done(pass *Pass) bool
}

// Pass is one message on its way through a [Layer].
type Pass struct {
	Message *message.Message
	// Call names the message, and has its retention. Its Key is empty for a
	// keyless message that is allowed.
	Call Call
	// Skipped is set by the Gate if the message was a duplicate.
	Skipped bool

	layer   *Layer
	outer   *Pass // the same message in a layer further out, if there is one
	wait    waiter
	refusal error // by a layer further in

	transaction  transactionWatch
	reachedInbox bool // a layer further in, which is not a Guard's, had the message
}

// NewLayer returns a Layer.
func NewLayer(config LayerConfig) *Layer {
	config.Lease = cmp.Or(config.Lease, defaultLease)
	config.Logger = usercode.Logger(config.Logger)
	return &Layer{config: config, advicePaces: newAdvicePaces()}
}

// Handle takes msg through gate. Only the outermost layer hands a failure back,
// so that no key is still claimed while its message is held or nacked.
func (l *Layer) Handle(msg *message.Message, rules MiddlewareConfig, gate Gate) (outputs []*message.Message, err error) {
	p := l.newPass(msg, rules)
	if p.Nacked() {
		return nil, ErrNacked // An outer Retry has handed it in again; its redelivery will run it.
	}
	unnamed := p.name(rules)
	if guard, ok := gate.(*guarded); ok {
		unnamed = guard.admit(p, rules, unnamed)
	}
	if p.outer != nil {
		return p.throughInside(gate, unnamed)
	}
	if p.wait.hook != nil {
		outputs, err = p.throughWithHook(gate, unnamed)
	} else {
		outputs, err = p.through(gate, unnamed)
		p.hold(err)
	}
	if VerdictOf(err).Kind == VerdictDefer {
		msg.Nack() // Otherwise an outer PoisonQueue would turn the error into an ack.
	}
	return outputs, err
}

func (l *Layer) newPass(msg *message.Message, rules MiddlewareConfig) *Pass {
	ctx, limit := msg.Context(), cmp.Or(rules.Wait, l.config.Wait)
	p := &Pass{Message: msg, layer: l, wait: waiter{
		ctx: ctx, closing: l.config.Closing, began: time.Now(), forOwner: limit, forStore: limit,
		forMessage: true,
	}}
	switch found := ctx.Value(messageKey{}).(type) {
	case Hook:
		p.wait.hook = found
	case *Pass:
		if found.Message == msg {
			p.outer = found
			p.wait.hook = found.wait.hook
		}
	}
	if p.outer != nil && p.wait.hook != nil {
		p.adopt(Terms{OwnerWait: p.outer.wait.forOwner, StoreWait: p.outer.wait.forStore, Stop: p.outer.wait.stop})
	}
	return p
}

func (p *Pass) adopt(terms Terms) {
	p.wait.forOwner = terms.OwnerWait
	p.wait.forStore = terms.StoreWait
	p.wait.stop = terms.Stop
	p.wait.next = terms.Next
}

// name sets p.Call, and returns why the message has no usable name if it has none.
func (p *Pass) name(rules MiddlewareConfig) (err error) {
	config := &p.layer.config
	var inherited Call
	if config.Inherit && p.outer != nil && p.outer.Call.Key != "" {
		inherited = p.outer.Call
	}
	rules.Scope = cmp.Or(rules.Scope, inherited.Scope)
	rules.Retention = cmp.Or(rules.Retention, config.Retention, max(defaultRetention, inherited.Retention))
	// Under a key of its own, the same key may well come with another payload.
	sameKey := rules.Key == nil && inherited.Key != ""
	if sameKey {
		key := inherited.Key
		rules.Key = func(*message.Message) (string, error) { return key, nil }
	}

	p.Call, err = rules.Call(p.Message)
	if sameKey && p.Call.Fingerprint == nil {
		p.Call.Fingerprint = inherited.Fingerprint
	}
	if rules.AllowKeyless && errors.Is(err, ErrNoKey) {
		return nil
	}
	return cmp.Or(err, p.ID().Validate())
}

func (p *Pass) through(gate Gate, unnamed error) ([]*message.Message, error) {
	if unnamed != nil {
		err := p.layer.Refuse(p.wait.ctx, ID{Scope: p.Call.Scope}, p.wait.began, unnamed)
		if guard, ok := gate.(*guarded); ok {
			err = guard.guard.parkRefused(p, err)
		}
		return nil, err
	}
	if p.Call.Key == "" {
		p.report(Unguarded)
	}
	return gate.Run(p)
}

// throughInside is for a layer behind another. Its refusal stands as a nack would:
// middleware between the two can neither swallow it nor retry past it.
func (p *Pass) throughInside(gate Gate, unnamed error) ([]*message.Message, error) {
	if p.outer.refusal != nil {
		return nil, p.outer.refusal
	}
	outputs, err := p.through(gate, unnamed)
	_, isGuard := gate.(*guarded)
	p.outer.reachedInbox = p.reachedInbox || !isGuard
	p.outer.Skipped = p.Skipped
	if VerdictOf(err).Refusal {
		p.outer.refusal = err
	}
	return outputs, err
}

func (p *Pass) throughWithHook(gate Gate, unnamed error) (outputs []*message.Message, err error) {
	terms := p.wait.hook.Entered(p)
	p.adopt(terms)
	err = errUnfinished
	defer func() { p.wait.hook.Left(err, p.Skipped) }()
	if !terms.Early {
		return p.through(gate, unnamed)
	}
	// A message that goes on waiting has no error, which outer middleware would
	// log, retry or poison.
	p.Skipped = unnamed == nil && p.Call.Key != "" && gate.Done(p)
	if p.Skipped {
		p.report(Duplicate)
	} else {
		p.Message.Nack()
	}
	return nil, nil
}

// ID returns the ID of the message's record.
func (p *Pass) ID() ID {
	return ID{Namespace: p.layer.config.Namespace, Scope: p.Call.Scope, Key: p.Call.Key}
}

// Wait pauses before another try at a key that is busy or a store that fails.
// It returns an error that wraps obstacle once the message should wait no more.
func (p *Pass) Wait(obstacle error) error { return p.wait.pause(obstacle) }

// Invoke calls handler with ctx as the message's context. A nack with no error
// gives [ErrNacked].
func (p *Pass) Invoke(ctx context.Context, handler message.HandlerFunc) ([]*message.Message, error) {
	msg := p.Message
	defer msg.SetContext(msg.Context())
	given := &passContext{Context: ctx, pass: p}
	msg.SetContext(given)
	outputs, err := handler(msg)
	err = usercode.Error(err)
	switch kind := VerdictOf(err).Kind; {
	case p.refusal != nil && (kind == VerdictDone || kind == VerdictRetry):
		return nil, p.refusal
	case err != nil:
		return nil, err
	case p.Nacked():
		return nil, ErrNacked
	case len(outputs) > 0 && msg.Context() != given:
		return detachInput(outputs, msg), nil
	}
	return outputs, nil
}

// detachInput puts a copy in the place of an input that is also an output. The
// copy keeps what the handler put in its context, such as a delay, when the input
// gets its own context back.
func detachInput(outputs []*message.Message, input *message.Message) []*message.Message {
	outputs = slices.Clone(outputs)
	for i, output := range outputs {
		if output == input {
			outputs[i] = input.Copy()
			outputs[i].SetContext(context.WithoutCancel(input.Context())) // An inner Timeout leaves it cancelled.
		}
	}
	return outputs
}

// TookTransaction reports whether the handler has taken the transaction of
// watermill-sql's subscriber from its context. That transaction commits after the
// ack, so a record of the work that is stored outside it may be false.
func (p *Pass) TookTransaction() bool { return p.transaction.taken.Load() }

// Nacked reports whether the message has been nacked.
func (p *Pass) Nacked() bool { return nacked(p.Message) }

func nacked(msg *message.Message) bool {
	select {
	case <-msg.Nacked():
		return true
	default:
		return false
	}
}

func (p *Pass) report(outcome Outcome) {
	p.layer.Observe(p.wait.ctx, Event{ID: p.ID(), Outcome: outcome, Duration: time.Since(p.wait.began)})
}

func (p *Pass) advise(text advice, err error) {
	id := p.ID()
	id.Key = id.Key[:min(len(id.Key), MaxKey)]
	p.layer.advise(p.wait.ctx, id, text, err)
}

// Observe passes event, under the Layer's namespace, to its [Observer].
func (l *Layer) Observe(ctx context.Context, event Event) {
	if l.observed() {
		event.Namespace = l.config.Namespace
		usercode.Notify(l.config.Logger, "the observer", func() { l.config.Observer(ctx, event) })
	}
}

func (l *Layer) observed() bool { return l.config.Observer != nil }

// Refuse reports why the work that began then will not run, and returns err.
// It does nothing for nil.
func (l *Layer) Refuse(ctx context.Context, id ID, began time.Time, err error) error {
	outcome := Unavailable
	switch {
	case err == nil:
		return nil
	case errors.Is(err, ErrBusy):
		outcome = Busy
	case errors.Is(err, ErrConflict):
		outcome = Conflict
	case IsPermanent(err):
		outcome = Rejected
	}
	l.Observe(ctx, Event{ID: id, Outcome: outcome, Duration: time.Since(began), Err: err})
	return err
}
