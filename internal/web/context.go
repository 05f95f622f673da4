package web

import (
	"context"
	"errors"
	"net/http"
	"sync/atomic"
	"time"
)

// ErrGaveUp stands for a handler that returned without answering, after its
// context had ended. net/http would call that 200.
var ErrGaveUp = errors.New("the handler gave up without answering")

// Detach returns r's context, with its deadline, but not ended by the client's going.
func Detach(r *http.Request) (context.Context, context.CancelFunc) {
	ctx := context.WithoutCancel(r.Context())
	if deadline, ok := r.Context().Deadline(); ok {
		return context.WithDeadline(ctx, deadline)
	}
	return ctx, func() {}
}

// HandlerContext is a handler's context. It notes whether the handler heeds its
// end, as one that does not has finished its work, however late it returns.
type HandlerContext struct {
	context.Context
	heeded atomic.Bool
}

// Deadline implements context.Context.
func (c *HandlerContext) Deadline() (time.Time, bool) {
	c.heeded.Store(true)
	return c.Context.Deadline()
}

// Done implements context.Context.
func (c *HandlerContext) Done() <-chan struct{} {
	c.heeded.Store(true)
	return c.Context.Done()
}

// Err implements context.Context.
func (c *HandlerContext) Err() error {
	c.heeded.Store(true)
	return c.Context.Err()
}

// Interrupted reports whether the context's end may have stopped the handler.
func (c *HandlerContext) Interrupted() bool { return c.heeded.Load() && c.Context.Err() != nil }
