package dedup

import (
	"context"
	"errors"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/watermilldedup/watermill-dedup/internal/record"
	"github.com/watermilldedup/watermill-dedup/internal/usercode"
)

// MiddlewareConfig adjusts [Guard.MiddlewareWith]. The zero value gives
// [Guard.Middleware].
type MiddlewareConfig struct {
	// Scope separates handlers that each must see the same message. Default the
	// handler's name. Give competing handlers with different names one Scope.
	Scope string
	// Key finds a message's key. Default [KeyFromID].
	Key KeyFunc
	// ComparePayload refuses, with [ErrConflict], a key that comes again with
	// another payload. By default the key alone decides.
	ComparePayload bool
	// AllowKeyless runs messages that have no key, unguarded. Without it they are
	// refused with [ErrNoKey] if Key is set, or if their subscriber has a [Hook]
	// and so can park them. Any other runs unguarded, and that is logged.
	AllowKeyless bool
	// Lease, Retention and Wait override the Guard's.
	Lease, Retention, Wait time.Duration
}

// Call returns the call that msg stands for under c. Its errors are permanent.
func (c MiddlewareConfig) Call(msg *message.Message) (Call, error) {
	call := Call{Scope: c.Scope, Lease: c.Lease, Retention: c.Retention, Wait: c.Wait}
	if call.Scope == "" {
		call.Scope = message.HandlerNameFromCtx(msg.Context())
	}
	if c.ComparePayload {
		call.Fingerprint = msg.Payload
	}
	if c.ComparePayload && msg.Payload == nil {
		call.Fingerprint = []byte{} // An empty payload is compared too.
	}
	if c.Key == nil {
		c.Key = KeyFromID
	}
	var key string
	err := usercode.Call(func() (err error) {
		key, err = c.Key(msg)
		return err
	})
	switch {
	case err != nil:
		return call, Permanent(err)
	case key == "":
		return call, ErrNoKey
	}
	call.Key = key
	return call, nil
}

// Middleware is Watermill middleware that runs h once for each message ID.
//
// A duplicate is acked without running. A message whose key is held, or whose
// store is down, waits and is never acked. If h fails, panics or nacks, the key
// is released, and the error's [Verdict] says when the message comes back.
// Messages that h returns are stored, and a redelivery publishes them again
// until one delivery is acked.
func (g *Guard) Middleware(h message.HandlerFunc) message.HandlerFunc {
	return g.MiddlewareWith(MiddlewareConfig{})(h)
}

// MiddlewareWith returns [Guard.Middleware] with other settings.
func (g *Guard) MiddlewareWith(config MiddlewareConfig) message.HandlerMiddleware {
	return func(h message.HandlerFunc) message.HandlerFunc {
		gate := &guarded{guard: g, ahead: claimAhead{guard: g, rules: config}, handler: h}
		return func(msg *message.Message) ([]*message.Message, error) {
			g.unacked.abandon(msg)
			return g.layer.Handle(msg, config, gate)
		}
	}
}

// guarded is the [Gate] that puts a handler behind a Guard.
type guarded struct {
	guard   *Guard
	handler message.HandlerFunc
	ahead   claimAhead
}

// admit settles what the Guard does with a message before its key is looked at.
// It clears the key of one that must run unguarded, and returns why one must not
// run. The message's naming under rules ended with unnamed.
func (m *guarded) admit(p *Pass, rules MiddlewareConfig, unnamed error) error {
	switch {
	case awaitsRequeue(p.Message):
		p.Call.Key = ""
		return nil
	case rules.Key == nil && p.wait.hook == nil && errors.Is(unnamed, ErrNoKey):
		// Refusing it would block its queue, where it was handled before the Guard came.
		p.advise(adviceKeyless, unnamed)
		return nil
	}
	return unnamed
}

var errRequeued = errors.New("dedup: the message was sent on, to a poison queue or for another try")

func (m *guarded) Run(p *Pass) ([]*message.Message, error) {
	ctx := p.Message.Context()
	if p.Call.Key == "" || claimedFurtherOut(p) {
		return p.Invoke(ctx, m.handler)
	}
	a, err := m.guard.begin(ctx, p.Call, p.wait.began)
	if err != nil {
		return nil, err
	}
	a.wait = p.wait
	if p.wait.next != nil {
		a.ahead = &m.ahead
	}
	d := &delivery{attempt: a, msg: p.Message}
	defer d.end()

	outputs, won, err := d.acquire()
	if !won {
		p.Skipped = err == nil && len(outputs) == 0
		if p.Skipped && failedElsewhere(p.Message) {
			p.advise(adviceRelay, nil)
		}
		return outputs, m.guard.parkRefused(p, err)
	}
	err = a.run(func(work context.Context) (err error) {
		requeue := watchRequeue(p.Message)
		defer func() {
			if requeue.end(p.Message) && err == nil {
				err = errRequeued
			}
		}()
		outputs, err = p.Invoke(work, m.handler)
		return err
	})
	switch {
	case errors.Is(err, errRequeued):
		return outputs, nil
	case err != nil:
		return nil, err
	case a.inTransaction():
		a.release()
		if !p.reachedInbox {
			a.reportInTransaction()
		}
	case len(outputs) > 0:
		d.completeWith(outputs)
	default:
		a.complete(record.None, nil)
	}
	return outputs, nil
}

// Done is false for a record whose outputs are unpublished, or whose content is
// another: the message has more to do when it is due.
func (m *guarded) Done(p *Pass) bool {
	found := m.guard.batcher.do(Op{Verb: Read, ID: p.ID()}).Record
	body, err := record.Decode(found.Data)
	return found.State == Done && err == nil && body.Kind != record.Outputs && !body.Sum.Differs(record.SumOf(p.Call.Fingerprint))
}

// claimedFurtherOut reports whether this Guard, added twice, already holds the
// key for this very delivery. Claiming again would wait on itself.
func claimedFurtherOut(p *Pass) bool {
	for outer := p.outer; outer != nil; outer = outer.outer {
		if outer.layer == p.layer && outer.ID() == p.ID() {
			return true
		}
	}
	return false
}
