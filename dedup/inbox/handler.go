package inbox

import (
	"context"
	"database/sql"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/record"
)

// With returns the same Inbox, but with the Scope, Key, ComparePayload and
// Retention of rules for the handlers that it makes. Without it they follow the
// Guard that they are behind, or else its defaults.
func (in *Inbox) With(rules dedup.MiddlewareConfig) *Inbox {
	view := *in
	view.rules = dedup.MiddlewareConfig{Scope: rules.Scope, Key: rules.Key, ComparePayload: rules.ComparePayload, Retention: rules.Retention}
	return &view
}

// Handler returns a Watermill handler that runs fn, in a transaction, once for
// each message. A duplicate is acked without running. If fn fails, panics or
// nacks, everything is rolled back, and its error's [dedup.Verdict] applies.
//
// Behind a Guard the commit comes before the completion, so a Guard whose store
// forgets costs only speed. An unreachable database gives [dedup.ErrUnavailable].
func (in *Inbox) Handler(fn func(msg *message.Message, tx *sql.Tx) error) message.NoPublishHandlerFunc {
	return in.handler(func(ctx context.Context, u *unit) error {
		return in.transact(ctx, []*unit{u}, func(ctx context.Context, tx *sql.Tx, _ []*unit) error {
			return u.invoke(ctx, func() error { return fn(u.pass.Message, tx) })
		})
	})
}

func (in *Inbox) handler(commit func(context.Context, *unit) error) message.NoPublishHandlerFunc {
	g := &gate{inbox: in, commit: commit}
	return func(msg *message.Message) error {
		_, err := in.layer.Handle(msg, in.rules, g)
		return err
	}
}

// gate is the [dedup.Gate] that puts a handler behind a marker.
type gate struct {
	inbox  *Inbox
	commit func(context.Context, *unit) error
}

func (g *gate) Run(p *dedup.Pass) ([]*message.Message, error) {
	ctx := p.Message.Context()
	u, err := g.inbox.newUnit(p.Call)
	if err != nil {
		return nil, g.inbox.layer.Refuse(ctx, u.id, u.began, err)
	}
	u.pass = p
	// Watermill's Timeout leaves an ended context on a message that Retry hands in
	// again. If that passed for an outage, the message would never spend an attempt.
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	err = g.commit(ctx, u)
	for unstarted(err) {
		if gaveUp := p.Wait(err); gaveUp != nil {
			err = gaveUp
			break
		}
		err = g.commit(ctx, u)
	}
	err = g.inbox.report(ctx, u, err)
	p.Skipped = err == nil && !u.fresh
	return nil, err
}

func (g *gate) Done(p *dedup.Pass) bool {
	ctx, cancel := context.WithTimeout(context.Background(), briefTimeout)
	defer cancel()
	status, body, err := g.inbox.readMarker(ctx, p.ID())
	return err == nil && status.State == dedup.Done && !body.Sum.Differs(record.SumOf(p.Call.Fingerprint))
}

// invoke calls handler while u's message has ctx, and u's ID, as its context.
func (u *unit) invoke(ctx context.Context, handler func() error) error {
	_, err := u.pass.Invoke(dedup.ContextWithID(ctx, u.id), func(*message.Message) ([]*message.Message, error) { return nil, handler() })
	return err
}
