package dedup

import (
	"context"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
)

// Hook carries what Ack and Nack cannot, between a subscriber and the Guard or
// inbox that handles one of its messages. It is for subscribers that can have
// their broker hold a message, as package consumer does. A message with a Hook
// is never held here for its verdict: the subscriber reads that in Left.
//
// If several layers handle one message, only the outermost calls Entered and
// Left. An outer Retry can make it do so more than once.
type Hook interface {
	// Entered is called first, once the message has been named. It may read the
	// pass and its message, but must not keep or change them.
	Entered(pass *Pass) Terms
	// StoreFailed is called after each failed try at the store.
	StoreFailed(err error)
	// Overran is called, from another goroutine, if the handler has not returned
	// soon after Config.MaxRun. Its error is permanent.
	Overran(err error)
	// Left is called last, after the key has been completed or released, and also
	// after a panic. Read err with [VerdictOf]. Skipped means a duplicate.
	Left(err error, skipped bool)
}

// Terms is what a subscriber asks for one message.
type Terms struct {
	// OwnerWait and StoreWait take the place of Config.Wait: how long the message
	// may wait here for another owner, and for a store that fails.
	OwnerWait, StoreWait time.Duration
	// Stop ends those waits, but not a running handler, when it is closed.
	Stop <-chan struct{}
	// Early means that the message is not due. Its handler does not run: the
	// message succeeds if its key is done, and is nacked otherwise.
	Early bool
	// Next is for a subscriber that hands in one message at a time. It returns the
	// one that will follow at once, or nil. A Guard then claims that one's key in
	// the same store call that completes this one.
	Next func() *message.Message
}

// messageKey finds a message's Hook, or the Pass of a layer that it has entered
// since. A Pass hides the Hook from outputs that inherit the handler's context.
type messageKey struct{}

// SetHook puts hook in the context of msg. It also serves a copy that middleware
// passes on with that context, but no message made behind a Guard or an inbox.
func SetHook(msg *message.Message, hook Hook) {
	msg.SetContext(context.WithValue(msg.Context(), messageKey{}, hook))
}
