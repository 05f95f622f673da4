package inbox

import (
	"context"
	"database/sql"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/handoff"
	"github.com/watermilldedup/watermill-dedup/internal/sqldb"
	"github.com/watermilldedup/watermill-dedup/internal/stableid"
)

// outageHold is how long a message waits for an unreachable database before it
// is handed back, so that an outage does not spin its queue.
const outageHold = 10 * time.Second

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
		u, err := in.unitOf(msg)
		if err != nil {
			return err
		}
		defer msg.SetContext(msg.Context())
		ctx := u.context(msg.Context())
		msg.SetContext(ctx)
		if err = sqldb.RetryIf(ctx, outageHold, unstarted, func() error { return run(ctx, u) }); unstarted(err) {
			err = handoff.Blameless{Err: err}
		}
		return in.report(ctx, u, err)
	}
}

func (in *Inbox) unitOf(msg *message.Message) (*unit, error) {
	rules := dedup.MiddlewareConfig{Scope: in.config.Scope, Key: in.config.Key, ComparePayload: in.config.ComparePayload}
	if guard, ok := msg.Context().Value(stableid.ContextKey{}).(stableid.Work); ok && guard.Message() == msg {
		_, scope, key := guard.Names()
		if rules.Scope == "" {
			rules.Scope = scope
		}
		if rules.Key == nil {
			rules.Key = func(*message.Message) (string, error) { return key, nil }
		}
	}
	call, err := rules.Call(msg)
	if err != nil {
		return nil, err
	}
	u, err := in.newUnit(call)
	if err == nil {
		u.message = msg
	}
	return u, err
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
