// Package handoff carries what a subscriber and the handlers behind it need to
// tell each other, and Watermill's Ack and Nack cannot.
package handoff

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
)

// ErrNacked stands for a nack that came without an error.
var ErrNacked = errors.New("the message was nacked")

// Blameless marks an error that kept a handler from starting its work.
type Blameless struct{ Err error }

func (b Blameless) Error() string { return b.Err.Error() }
func (b Blameless) Unwrap() error { return b.Err }

// ContextKey is the context key under which a *Note is found.
type ContextKey struct{}

// PeekKey finds the same *Note, even behind a Guard, which hides ContextKey.
type PeekKey struct{}

// Note travels in the context of a message whose subscriber can have the broker
// hold it for a while, at no cost to its attempts.
type Note struct {
	Stop      <-chan struct{} // closed at shutdown: end waits, but not handlers
	OwnerWait time.Duration   // how long to wait here for another owner
	StoreWait time.Duration   // how long to wait here for the store

	failure atomic.Pointer[Failure]
}

// Failure is why a message was nacked.
type Failure struct {
	Err error
	// Blameless means that the message was kept from running, or from
	// finishing, by something other than itself or its handler.
	Blameless bool
}

// From returns the note in ctx, or nil.
func From(ctx context.Context) *Note {
	note, _ := ctx.Value(ContextKey{}).(*Note)
	return note
}

// Fail records a failure. It does nothing on a nil Note.
func (n *Note) Fail(err error, blameless bool) {
	if n != nil {
		n.failure.Store(&Failure{Err: err, Blameless: blameless})
	}
}

// Failure returns the last failure recorded, or [ErrNacked] if there was none.
func (n *Note) Failure() Failure {
	if failure := n.failure.Load(); failure != nil {
		return *failure
	}
	return Failure{Err: ErrNacked}
}

// HandBack tells the subscriber why msg failed, and returns err. A blameless
// message is nacked now, or an outer PoisonQueue would turn the error into an ack.
func HandBack(msg *message.Message, err error, blameless bool) error {
	From(msg.Context()).Fail(err, blameless)
	if blameless {
		msg.Nack()
	}
	return err
}

// MinHold is the least that a refused message is held, if its subscriber has no
// Note, so that a broker which redelivers at once does not spin.
const MinHold = time.Second

// Nacked reports whether msg has been nacked.
func Nacked(msg *message.Message) bool {
	select {
	case <-msg.Nacked():
		return true
	default:
		return false
	}
}
