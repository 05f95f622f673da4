package dedup

import (
	"context"
	"errors"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/watermilldedup/watermill-dedup/internal/handoff"
	"github.com/watermilldedup/watermill-dedup/internal/record"
	"github.com/watermilldedup/watermill-dedup/internal/stableid"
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
	// AllowKeyless runs messages that have no key, unguarded. By default they
	// are refused with [ErrNoKey].
	AllowKeyless bool
	// Lease, Retention and Wait override the Guard's.
	Lease, Retention, Wait time.Duration
}

// Call returns the call that msg stands for under c. Its errors are permanent.
func (c MiddlewareConfig) Call(msg *message.Message) (call Call, err error) {
	call = Call{Scope: c.Scope, Lease: c.Lease, Retention: c.Retention, Wait: c.Wait}
	if call.Scope == "" {
		call.Scope = message.HandlerNameFromCtx(msg.Context())
	}
	if c.ComparePayload {
		if call.Fingerprint = msg.Payload; call.Fingerprint == nil {
			call.Fingerprint = []byte{}
		}
	}
	if c.Key == nil {
		c.Key = KeyFromID
	}
	if call.Key, err = c.Key(msg); err == nil && call.Key == "" {
		err = ErrNoKey
	}
	return call, Permanent(err)
}

// Middleware is Watermill middleware that runs h once for each message ID.
//
// A duplicate is acked without running. A message whose key is held, or whose
// store is down, waits and is never acked. If h fails, panics or nacks, the key
// is released. Messages that h returns are stored, and a redelivery publishes
// them again until one delivery is acked.
func (g *Guard) Middleware(h message.HandlerFunc) message.HandlerFunc {
	return g.MiddlewareWith(MiddlewareConfig{})(h)
}

// MiddlewareWith returns [Guard.Middleware] with other settings.
func (g *Guard) MiddlewareWith(config MiddlewareConfig) message.HandlerMiddleware {
	return func(h message.HandlerFunc) message.HandlerFunc {
		return (&guarded{guard: g, config: config, handler: h}).handle
	}
}

// guarded is a handler behind the middleware.
type guarded struct {
	guard   *Guard
	config  MiddlewareConfig
	handler message.HandlerFunc
}

var errPoisoned = errors.New("dedup: the message went to the poison queue")

func (m *guarded) handle(msg *message.Message) ([]*message.Message, error) {
	ctx, arrived := msg.Context(), time.Now()
	if handoff.Nacked(msg) {
		return nil, handoff.ErrNacked // an outer Retry: the redelivery will run it
	}
	m.guard.unacked.abandon(msg)

	call, err := m.config.Call(msg)
	if err != nil {
		if m.config.AllowKeyless && errors.Is(err, ErrNoKey) {
			m.guard.Observe(ctx, Event{ID: ID{Scope: call.Scope}, Outcome: Unguarded})
			return m.handler(msg)
		}
		m.guard.Observe(ctx, Event{ID: ID{Scope: call.Scope}, Outcome: Rejected, Err: err})
		return nil, m.refuse(msg, arrived, err)
	}
	if m.heldFor(msg, call) {
		return m.handler(msg)
	}

	a, err := m.guard.begin(ctx, call)
	if err != nil {
		return nil, m.refuse(msg, arrived, err)
	}
	d := &delivery{attempt: a, msg: msg}
	defer d.end()
	a.work.message = msg
	a.wait.forMessage, a.wait.forStore = true, a.wait.forOwner
	if note := handoff.From(ctx); note != nil {
		a.wait.stop = note.Stop
		a.wait.forOwner, a.wait.forStore = note.OwnerWait, note.StoreWait
	}

	outputs, won, err := d.acquire()
	if err != nil {
		return nil, m.refuse(msg, arrived, err)
	}
	if !won {
		return outputs, nil
	}

	err = a.run(func(work context.Context) (err error) {
		outputs, err = m.callHandler(work, msg)
		return err
	})
	switch {
	case errors.Is(err, errPoisoned):
		return outputs, nil
	case err != nil:
		return nil, handoff.HandBack(msg, err, !IsPermanent(err) && (a.lostToStore() || errors.As(err, new(handoff.Blameless))))
	case len(outputs) > 0:
		d.completeWith(outputs)
	default:
		a.complete(record.None, nil)
	}
	return outputs, nil
}

// heldFor reports whether this Guard, added twice, already holds the key for
// this very delivery. Claiming again would wait on itself.
func (m *guarded) heldFor(msg *message.Message, call Call) bool {
	outer, ok := msg.Context().Value(stableid.ContextKey{}).(*workContext)
	return ok && outer.message == msg && outer.attempt.guard == m.guard &&
		outer.attempt.id.Scope == call.Scope && outer.attempt.id.Key == call.Key
}

// callHandler runs the handler under work, and turns the ways in which it can
// fail without an error into errors.
func (m *guarded) callHandler(work context.Context, msg *message.Message) ([]*message.Message, error) {
	defer msg.SetContext(msg.Context())
	msg.SetContext(work)
	poison := watchPoison(msg)

	outputs, err := m.handler(msg)
	switch {
	case err != nil:
		return nil, err
	case handoff.Nacked(msg):
		return nil, handoff.ErrNacked
	case poison.happened(msg):
		return outputs, errPoisoned
	}
	return outputs, nil
}
