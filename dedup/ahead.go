package dedup

import (
	"sync"
	"time"

	"github.com/watermilldedup/watermill-dedup/internal/record"
)

// aheadFor is about how long a claim waits for its message.
const aheadFor = 50 * time.Millisecond

// claimAhead lets messages that run strictly one after another take one round trip
// to the store each, and not two. A message's completion carries the next one's
// claim, which waits here until that message comes, or is released if it does not.
//
// The next handler still starts only after the completion has been answered.
type claimAhead struct {
	guard *Guard
	rules MiddlewareConfig

	mu       sync.Mutex
	claim    *wonClaim
	sweeping bool
}

type wonClaim struct {
	op   Op
	sent time.Time
}

// claimFor returns the claim that may travel with a's completion, if there is one.
func (c *claimAhead) claimFor(a *attempt) (op Op, ok bool) {
	// Outer middleware may yet change the payload, and a claim with the wrong
	// fingerprint would get its message refused.
	if c == nil || c.rules.ComparePayload {
		return op, false
	}
	msg := a.wait.next()
	if msg == nil {
		return op, false
	}
	call, err := c.rules.Call(msg)
	op = a.op(Claim, a.lease.ttl, record.Body{}.Encode())
	op.ID.Key = call.Key
	op.Owner = newOwner()
	return op, err == nil && op.ID != a.id && op.ID.Validate() == nil
}

// complete performs a's completion, with the next message's claim if it can. c may be nil.
func (c *claimAhead) complete(a *attempt, completion Op) Reply {
	claim, ok := c.claimFor(a)
	if !ok {
		return a.guard.batcher.do(completion)
	}
	sent := time.Now()
	completed, claimed := c.guard.batcher.doBoth(completion, claim)
	won := &wonClaim{claim, sent}
	switch {
	case claimed.Applied:
		c.keep(won)
	case claimed.Err != nil:
		c.release(won) // The store may have it all the same.
	}
	return completed
}

func (c *claimAhead) keep(won *wonClaim) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.discard()
	c.claim = won
	if !c.sweeping {
		c.sweeping = true
		c.guard.background(c.sweep)
	}
}

// take hands over the claim on id, if that is the one here. c may be nil.
func (c *claimAhead) take(id ID) *wonClaim {
	if c == nil {
		return nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	won := c.claim
	if won == nil || won.op.ID != id {
		return nil
	}
	c.claim = nil
	return won
}

// sweep runs while a claim is here, and releases one that has waited too long.
func (c *claimAhead) sweep() {
	for again := true; again; {
		time.Sleep(aheadFor)
		c.mu.Lock()
		if c.claim != nil && time.Since(c.claim.sent) >= aheadFor {
			c.discard()
		}
		again = c.claim != nil
		c.sweeping = again
		c.mu.Unlock()
	}
}

// discard releases the claim that is here, if any. c.mu is held.
func (c *claimAhead) discard() {
	if c.claim != nil {
		c.release(c.claim)
		c.claim = nil
	}
}

func (c *claimAhead) release(won *wonClaim) {
	c.guard.background(func() { c.guard.batcher.do(Op{Verb: Release, ID: won.op.ID, Owner: won.op.Owner}) })
}
