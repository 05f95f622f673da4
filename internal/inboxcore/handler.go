package inboxcore

import (
	"context"
	"errors"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/record"
	"github.com/watermilldedup/watermill-dedup/internal/sqldb"
)

// With returns the same Inbox with other rules for its handlers.
func (in *Inbox[T]) With(rules dedup.MiddlewareConfig) *Inbox[T] {
	view := *in
	view.rules = dedup.MiddlewareConfig{Scope: rules.Scope, Key: rules.Key, ComparePayload: rules.ComparePayload, Retention: rules.Retention}
	return &view
}

// Handler runs fn in a transaction for each message.
func (in *Inbox[T]) Handler(fn func(*message.Message, T) error) message.NoPublishHandlerFunc {
	work := messageWork(fn)
	return in.handler(dedup.Committed, func(ctx context.Context, u *unit) error {
		return u.retrying(func() error { return in.transact(ctx, []*unit{u}, work) })
	})
}

var errNoTx = errors.New("inbox: the message's context has no transaction; HandlerTx is for a subscriber that provides one, and Handler for any other")

// HandlerTx runs fn in the transaction that txOf finds in each message's context.
func (in *Inbox[T]) HandlerTx(txOf func(context.Context) T, fn func(*message.Message, T) error) message.NoPublishHandlerFunc {
	work := messageWork(fn)
	return in.handler(dedup.Staged, func(ctx context.Context, u *unit) error {
		var none T
		tx := txOf(ctx)
		if tx == none {
			return errNoTx
		}
		err := in.lent(ctx, tx, u, work)
		if errors.Is(err, errEnded) || sqldb.Conflict(err) {
			return unstartedError{err} // The cure is a new transaction, which only the subscriber can begin.
		}
		return err
	})
}

func messageWork[T any](fn func(*message.Message, T) error) work[T] {
	return func(ctx context.Context, tx T, fresh []*unit) error {
		u := fresh[0]
		return u.invoke(ctx, func() error { return fn(u.pass.Message, tx) })
	}
}

func (in *Inbox[T]) handler(success dedup.Outcome, run func(context.Context, *unit) error) message.NoPublishHandlerFunc {
	g := &gate[T]{inbox: in, success: success, run: run}
	return func(msg *message.Message) error {
		_, err := in.layer.Handle(msg, in.rules, g)
		return err
	}
}

// gate is the [dedup.Gate] that puts a handler behind a marker.
type gate[T comparable] struct {
	inbox   *Inbox[T]
	success dedup.Outcome
	run     func(context.Context, *unit) error
}

func (g *gate[T]) Run(p *dedup.Pass) ([]*message.Message, error) {
	ctx := p.Message.Context()
	u, err := g.inbox.newUnit(p.Call)
	if err != nil {
		return nil, g.inbox.layer.Refuse(ctx, u.id, u.began, err)
	}
	u.pass, u.watch = p, p
	// Watermill's Timeout leaves an ended context on a message that Retry hands in
	// again. If that passed for an outage, the message would never spend an attempt.
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	err = g.inbox.report(ctx, u, g.success, g.run(ctx, u))
	p.Skipped = err == nil && !u.fresh
	return nil, err
}

func (g *gate[T]) Done(p *dedup.Pass) bool {
	ctx, cancel := context.WithTimeout(context.Background(), briefTimeout)
	defer cancel()
	status, body, err := g.inbox.readMarker(ctx, p.ID())
	return err == nil && status.State == dedup.Done && !body.Sum.Differs(record.SumOf(p.Call.Fingerprint))
}

// retrying calls try, and again for as long as u's message may wait, while the
// database is unavailable or another's marker is pending.
func (u *unit) retrying(try func() error) error {
	for {
		err := try()
		switch {
		case unstarted(err):
			if gaveUp := u.pass.Wait(err); gaveUp != nil {
				return gaveUp
			}
		case err == nil && u.busy():
			if gaveUp := u.pass.Wait(u.err); gaveUp != nil {
				u.err = gaveUp
				return nil
			}
		default:
			return err
		}
	}
}

// invoke calls handler while u's message has ctx, and u's ID, as its context.
func (u *unit) invoke(ctx context.Context, handler func() error) error {
	_, err := u.pass.Invoke(dedup.ContextWithID(ctx, u.id), func(*message.Message) ([]*message.Message, error) { return nil, handler() })
	return err
}
