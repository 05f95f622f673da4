package dedup

import (
	"context"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/watermilldedup/watermill-dedup/internal/handoff"
	"github.com/watermilldedup/watermill-dedup/internal/stableid"
)

// workContext is the context that the work runs under: the caller's, which the
// attempt can also cancel. The cancellable child is made only when it is first
// needed, as that takes a lock which every message of a subscription shares.
type workContext struct {
	attempt *attempt
	message *message.Message // nil outside the middleware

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
		if c.child, c.cancelChild = context.WithCancelCause(c.attempt.ctx); c.closed {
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
	if c.closed = true; c.child != nil {
		c.cancelChild(nil)
	}
}

func (c *workContext) Deadline() (time.Time, bool) { return c.attempt.ctx.Deadline() }
func (c *workContext) Done() <-chan struct{}       { return c.current(true).Done() }

func (c *workContext) Err() error {
	c.attempt.checkLease()
	return c.current(false).Err()
}

// Value adds the work's identity, and hides the subscriber's note from any
// message that inherits this context.
func (c *workContext) Value(key any) any {
	switch key.(type) {
	case stableid.ContextKey:
		return c
	case handoff.ContextKey:
		return nil
	}
	return c.current(false).Value(key)
}

// Names implements [stableid.Work].
func (c *workContext) Names() (namespace, scope, key string) {
	id := c.attempt.id
	return id.Namespace, id.Scope, id.Key
}

// Message implements [stableid.Work].
func (c *workContext) Message() *message.Message { return c.message }

// Retention implements [stableid.Work].
func (c *workContext) Retention() time.Duration { return c.attempt.retention }
