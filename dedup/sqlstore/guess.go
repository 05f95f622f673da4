package sqlstore

import (
	"sync/atomic"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/watermilldedup/watermill-dedup/dedup"
)

// rememberClaims is how many of its own claims a Store keeps in mind.
const rememberClaims = 8192

// guesser spares the read where a row's state is likely known. A wrong guess is
// safe: its write is conditional like any other, and then the row is read.
type guesser struct {
	stamps   *lru.Cache[claim, int64] // of the claims that this Store wrote
	repeated atomic.Bool              // the latest claims found many rows, so the next may too
}

type claim struct {
	id    dedup.ID
	owner dedup.Owner
}

func newGuesser() *guesser {
	stamps, _ := lru.New[claim, int64](rememberClaims) // fails only for a size below one
	return &guesser{stamps: stamps}
}

// guess fills r, if it can, with a state in which its one operation applies.
func (g *guesser) guess(r *row, ops []dedup.Op) bool {
	op := &ops[r.ops[0]]
	switch key := (claim{op.ID, op.Owner}); {
	case len(r.ops) > 1:
	case op.Verb == dedup.Claim:
		return !g.repeated.Load()
	case op.Verb == dedup.Complete: // which applies even if that claim has expired
		if stamp, ok := g.stamps.Peek(key); ok {
			g.stamps.Remove(key)
			r.stamp, r.record = stamp, dedup.Record{State: dedup.Claimed, Owner: op.Owner}
			return true
		}
	}
	return false
}

// wrote notes a row that was written with stamp.
func (g *guesser) wrote(r *row, ops []dedup.Op, stamp int64) {
	if r.record.State == dedup.Claimed {
		g.stamps.Add(claim{ops[r.ops[0]].ID, r.record.Owner}, stamp)
	}
}

// learn notes whether a batch's claims were mostly for new keys.
func (g *guesser) learn(ops []dedup.Op, replies []dedup.Reply) {
	claims, lost := 0, 0
	for i := range ops {
		if ops[i].Verb == dedup.Claim {
			claims++
			if !replies[i].Applied {
				lost++
			}
		}
	}
	if claims > 0 {
		g.repeated.Store(lost*10 > claims)
	}
}
