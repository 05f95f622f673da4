package dedup

import (
	"cmp"
	"context"
	"time"

	"github.com/watermilldedup/watermill-dedup/internal/record"
)

// MarkDone records a key as done without running anything, which undoes
// [Guard.Forget]. A zero retention is the Guard's. A key that is done already stays as
// it is, and a live claim gives [ErrBusy]. No [Observer] is told.
func (g *Guard) MarkDone(ctx context.Context, scope, key string, retention time.Duration) error {
	op := Op{Verb: Claim, ID: ID{g.config.Namespace, scope, key}, Owner: newOwner(), TTL: g.config.Lease, Data: record.Body{}.Encode()}
	retention = cmp.Or(retention, g.config.Retention)
	if err := validateTTLs(op.TTL, retention); err != nil {
		return err
	}
	reply := g.ask(ctx, op)
	if reply.Applied {
		op.Verb = Complete
		op.TTL = retention
		reply = g.ask(ctx, op)
	}
	if reply.Err == nil && !reply.Applied && reply.Record.State != Done {
		return ErrBusy
	}
	return reply.Err
}
