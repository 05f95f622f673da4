package inbox

import (
	"cmp"
	"context"
	"database/sql"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/handoff"
	"github.com/watermilldedup/watermill-dedup/internal/sqldb"
	"github.com/watermilldedup/watermill-dedup/internal/stableid"
)

// With returns the same Inbox, but with the Scope, Key, ComparePayload and
// Retention of rules for the handlers that it makes. Without it they follow the
// Guard that they are behind, or else its defaults.
func (in *Inbox) With(rules dedup.MiddlewareConfig) *Inbox {
	view := *in
	view.rules = rules
	return &view
}

// Handler returns a Watermill handler that runs fn, in a transaction, once for
// each message. A duplicate is acked without running. If fn fails, panics or
// nacks, everything is rolled back.
//
// Behind a Guard the commit comes before the completion, so a Guard whose store
// forgets costs only speed. An unreachable database gives [dedup.ErrUnavailable].
func (in *Inbox) Handler(fn func(msg *message.Message, tx *sql.Tx) error) message.NoPublishHandlerFunc {
	return in.handler(func(ctx context.Context, u *unit) error {
		return in.transact(ctx, []*unit{u}, func(ctx context.Context, tx *sql.Tx, _ []*unit) error {
			u.message.SetContext(ctx)
			return orNacked(fn(u.message, tx), u)
		})
	})
}

// handler names a message, and has run commit it.
func (in *Inbox) handler(run func(context.Context, *unit) error) message.NoPublishHandlerFunc {
	return func(msg *message.Message) error {
		outer := msg.Context()
		guard, _ := outer.Value(stableid.ContextKey{}).(stableid.Work)
		if guard != nil && guard.Message() != msg {
			guard = nil
		}
		note, _ := outer.Value(handoff.PeekKey{}).(*handoff.Note)

		u, err := in.unitOf(msg, guard)
		if err == nil {
			err = in.outlast(u, note, run)
		}
		switch err = in.report(outer, u, err); {
		case unstarted(err) && guard != nil:
			return handoff.Blameless{Err: err} // for the Guard to hand back, once it has let go
		case unstarted(err), err != nil && (u.key == nil || u.err != nil):
			if note == nil {
				time.Sleep(handoff.MinHold - time.Since(u.began))
			}
			return handoff.HandBack(msg, err, unstarted(err))
		}
		return err
	}
}

// outlast calls run, and again while the database is unreachable: for as long
// as the subscriber wants, or else for Config.Timeout.
func (in *Inbox) outlast(u *unit, note *handoff.Note, run func(context.Context, *unit) error) error {
	defer u.message.SetContext(u.message.Context())
	ctx := u.context(u.message.Context())
	u.message.SetContext(ctx)
	limit, stop := in.config.Timeout, (<-chan struct{})(nil)
	if note != nil {
		limit, stop = note.StoreWait, note.Stop
	}
	return sqldb.RetryIf(ctx, limit, func(err error) bool {
		select {
		case <-stop:
			return false
		default:
			return unstarted(err)
		}
	}, func() error { return run(ctx, u) })
}

// unitOf names msg. After an error the unit has no key, and serves only to report.
func (in *Inbox) unitOf(msg *message.Message, guard stableid.Work) (*unit, error) {
	rules := in.rules
	if guard != nil {
		_, scope, key := guard.Names()
		rules.Scope = cmp.Or(rules.Scope, scope)
		rules.Retention = cmp.Or(rules.Retention, in.config.Retention, max(defaultRetention, guard.Retention()))
		if rules.Key == nil {
			rules.Key = func(*message.Message) (string, error) { return key, nil }
		}
	}
	call, err := rules.Call(msg)
	u, invalid := in.newUnit(call)
	if u.message = msg; err != nil {
		u.key = nil
	}
	return u, cmp.Or(err, invalid)
}

// orNacked returns err, or an error if any of units has been nacked.
func orNacked(err error, units ...*unit) error {
	for i := 0; err == nil && i < len(units); i++ {
		if handoff.Nacked(units[i].message) {
			err = handoff.ErrNacked
		}
	}
	return err
}
