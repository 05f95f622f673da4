// Package invoke takes one message through a handler and finds out its verdict,
// whether the handler is called here or by a router of the user's.
package invoke

import (
	"errors"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/usercode"
)

// TraceKey is the metadata entry that names a message's trace, by W3C Trace Context.
const TraceKey = "traceparent"

var errNotDue = errors.New("the message is not due")

// Result is how a run ended.
type Result struct {
	Err     error
	Skipped bool // the message was a duplicate

	// The rest is zero if the message reached no Guard or inbox.
	ID        dedup.ID
	Retention time.Duration // of its key
	Trace     string        // its TraceKey, which middleware may have set
}

// Run is one message's pass through a handler. It is the part of a [dedup.Hook]
// that collects the verdict.
type Run struct {
	Terms dedup.Terms

	mu     sync.Mutex
	told   Result
	inside bool          // between Entered and Left
	left   chan struct{} // set while Await waits for Left
}

// Entered implements [dedup.Hook].
func (r *Run) Entered(pass *dedup.Pass) dedup.Terms {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.told = Result{ID: pass.ID(), Retention: pass.Call.Retention, Trace: pass.Message.Metadata[TraceKey]}
	r.inside = true
	return r.Terms
}

// Left implements [dedup.Hook].
func (r *Run) Left(err error, skipped bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.told.Err = err
	r.told.Skipped = skipped
	r.inside = false
	if r.left != nil {
		close(r.left)
		r.left = nil
	}
}

// Call calls handler. Its return decides, so a handler that acks early keeps its
// retries. A panic becomes a [usercode.Panic].
func (r *Run) Call(handler message.HandlerFunc, msg *message.Message) Result {
	err := usercode.Call(func() error {
		outputs, err := handler(msg)
		if err == nil && len(outputs) > 0 {
			return message.ErrOutputInNoPublisherHandler
		}
		return err
	})
	result := r.result(err, closed(msg.Nacked()))
	// Middleware may be waiting for one of these, as a router would send it.
	if result.Err == nil {
		msg.Ack()
	} else {
		msg.Nack()
	}
	return result
}

// Await waits for the ack or nack of a message that a router has been given,
// or until abandoned is closed.
func (r *Run) Await(acked, nacked, abandoned <-chan struct{}) Result {
	select {
	case <-acked:
		return r.result(nil, false)
	case <-nacked:
	case <-abandoned:
	}
	// A handler that nacks by itself has yet to return its error.
	left := make(chan struct{})
	r.mu.Lock()
	r.left = left
	inside := r.inside
	r.mu.Unlock()
	if inside {
		select {
		case <-left:
		case <-abandoned:
		}
	}
	return r.result(nil, !closed(acked))
}

// result joins what the handler returned with what the hook was told. After a
// nack, outer middleware may have swallowed or replaced the error, and then only
// a verdict of its own overrules the hook's.
func (r *Run) result(returned error, nacked bool) Result {
	r.mu.Lock()
	result := r.told
	r.mu.Unlock()
	kind := dedup.VerdictOf(returned).Kind
	switch {
	case r.Terms.Early && !result.Skipped:
		result.Err = errNotDue // A nack cannot say so if middleware has acked first.
	case nacked && result.Err != nil && (kind == dedup.VerdictDone || kind == dedup.VerdictRetry):
	case nacked && returned == nil:
		result.Err = dedup.ErrNacked
	default:
		result.Err = returned
	}
	return result
}

func closed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}
