package dedup

import (
	"context"
	"sync"
	"time"
)

// workContext is the context that the work runs under: the caller's, which the
// attempt can also cancel. The cancellable child is made only when it is first
// needed, as that takes a lock which every message of a subscription shares.
// With 256 callers that is worth about a sixth of the middleware's speed.
type workContext struct {
	attempt *attempt
	// isLock leaves the caller's ID in place: a lock is not a unit of work.
	isLock      bool
	transaction transactionWatch

	mu          sync.Mutex
	child       context.Context
	cancelChild context.CancelCauseFunc
	closed      bool
}

// current returns the context to ask, making the child if that is asked for or
// if it would differ from the caller's.
func (c *workContext) current(needChild bool) context.Context {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.child == nil {
		if !needChild && !c.closed {
			return c.attempt.ctx
		}
		c.child, c.cancelChild = context.WithCancelCause(c.attempt.ctx)
		if c.closed {
			c.cancelChild(nil)
		}
	}
	return c.child
}

func (c *workContext) cancel(cause error) {
	c.current(true)
	c.cancelChild(cause)
}

func (c *workContext) close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.closed = true
	if c.child != nil {
		c.cancelChild(nil)
	}
}

func (c *workContext) Deadline() (time.Time, bool) { return c.attempt.ctx.Deadline() }
func (c *workContext) Done() <-chan struct{}       { return c.current(true).Done() }

func (c *workContext) Err() error {
	c.attempt.checkLease()
	return c.current(false).Err()
}

func (c *workContext) Value(key any) any {
	if key == (idKey{}) && !c.isLock {
		return &c.attempt.id
	}
	value := c.current(false).Value(key)
	c.transaction.lookedUp(c.attempt.ctx, key, value)
	return value
}

// passContext is the context that a message has while a [Pass] invokes its handler.
type passContext struct {
	context.Context
	pass *Pass
}

func (c *passContext) Value(key any) any {
	if key == (messageKey{}) {
		return c.pass
	}
	value := c.Context.Value(key)
	c.pass.transaction.lookedUp(c.Context, key, value)
	return value
}
