package dedup

import (
	"context"
	"encoding/hex"
	"fmt"
	"time"

	"github.com/watermilldedup/watermill-dedup/internal/record"
)

// Status describes a record.
type Status struct {
	State       State
	TTL         time.Duration // time left, by the store's clock
	Result      []byte        // what [Guard.Do] would replay
	Size        int           // bytes stored beside the key, after compression
	Unpublished bool          // whether output messages still await an ack
}

// Inspect reads a record without changing it. It returns [ErrUnavailable],
// [ErrCorrupt], [ErrNoKey] or [ErrTooLong].
func (g *Guard) Inspect(ctx context.Context, scope, key string) (Status, error) {
	reply := g.ask(ctx, Op{Verb: Read, ID: ID{g.config.Namespace, scope, key}})
	if reply.Err != nil {
		return Status{}, reply.Err
	}
	found := reply.Record
	body, err := record.Decode(found.Data)
	if err != nil {
		return Status{}, fmt.Errorf("%w: %w", ErrCorrupt, err)
	}
	return Status{
		State: found.State, TTL: found.TTL, Result: body.Result(),
		Size: len(found.Data), Unpublished: body.Kind == record.Outputs,
	}, nil
}

// Forget deletes a record so that its work can run again, and reports whether
// there was one. A live claim gives [ErrBusy] unless force is set; its owner
// may then run beside the next one.
func (g *Guard) Forget(ctx context.Context, scope, key string, force bool) (bool, error) {
	id := ID{g.config.Namespace, scope, key}
	defer g.cache.remove(id)
	remembered := g.completions.find(id)
	if remembered != nil {
		g.completions.remove(remembered)
	}
	if reply := g.ask(ctx, Op{Verb: Forget, ID: id}); reply.Applied || reply.Err != nil {
		return reply.Applied, reply.Err
	}
	found := g.ask(ctx, Op{Verb: Read, ID: id})
	if found.Err != nil || found.Record.State == Absent {
		return remembered != nil, found.Err
	}
	if force {
		if reply := g.ask(ctx, Op{Verb: Release, ID: id, Owner: found.Record.Owner}); reply.Applied || reply.Err != nil {
			return reply.Applied, reply.Err
		}
	}
	return false, ErrBusy
}

// Check returns nil if the store would take a claim now, and otherwise
// [ErrUnavailable] or [ErrClosed]. It makes a claim that expires at once.
func (g *Guard) Check(ctx context.Context) error {
	if !g.active.enter() {
		return ErrClosed
	}
	defer g.active.leave()
	owner := newOwner()
	id := ID{g.config.Namespace, "dedup-check", hex.EncodeToString(owner[:])}
	return g.ask(ctx, Op{Verb: Claim, ID: id, Owner: owner, TTL: time.Millisecond}).Err
}

func (g *Guard) ask(ctx context.Context, op Op) Reply {
	if err := op.ID.Validate(); err != nil {
		return Reply{Err: err}
	}
	if ctx.Err() != nil {
		return Reply{Err: context.Cause(ctx)}
	}
	reply, _ := g.batcher.doUntil(ctx.Done(), op)
	return reply
}
