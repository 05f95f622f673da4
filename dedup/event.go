package dedup

import (
	"context"
	"time"
)

// Observer is told of every outcome. It is called from many goroutines, in the
// path of the work, so it must be quick.
type Observer func(ctx context.Context, event Event)

// Observers returns an Observer that calls each of all in turn.
func Observers(all ...Observer) Observer {
	return func(ctx context.Context, event Event) {
		for _, observe := range all {
			observe(ctx, event)
		}
	}
}

// Event is one outcome. Outcome, Namespace and Scope are safe to use as metric
// labels; Key is not.
type Event struct {
	ID
	Outcome  Outcome
	Duration time.Duration // what it measures depends on Outcome
	Count    int           // operations in a store call, or messages in a publish
	Err      error
	// Queue is set for a QueueReport, unless that is the last, as its consumer has stopped.
	Queue *QueueState
}

// QueueState is how a queue's consumer in this process is doing.
type QueueState struct {
	Running, Slots            int // handlers that run, and that may
	Connected, Paused, Outage bool
	Depth                     *QueueDepth // nil if the broker could not be asked
}

// QueueDepth counts the messages of a queue and its helpers that no consumer has in hand.
type QueueDepth struct {
	Ready   int // could run now
	Waiting int // for a retry or a delay
	Parked  int
}

// Outcome says what an [Event] reports.
type Outcome string

// Each call ends its wait with one of these. Duration is the wait.
const (
	Started     Outcome = "started"     // the claim was won; Handled or Failed follows
	Duplicate   Outcome = "duplicate"   // already done, so not run
	Republished Outcome = "republished" // already done, but its output messages go out again
	Busy        Outcome = "busy"        // another owner held the key
	Conflict    Outcome = "conflict"    // the key was used for different content
	Rejected    Outcome = "rejected"    // no usable key, or an unreadable record
	Unavailable Outcome = "unavailable" // the store failed, or the Guard is closed
	Unguarded   Outcome = "unguarded"   // it ran with no record, as a keyless message does
)

// What became of started work. For Handled and Failed, Duration is its run time.
const (
	Handled    Outcome = "handled"    // it succeeded
	Failed     Outcome = "failed"     // it failed, and a retry will run
	LeaseLost  Outcome = "lease_lost" // a second owner may have run beside it
	Unrecorded Outcome = "unrecorded" // it succeeded, but its completion or result was not stored
)

// StoreCall reports one batch sent to the store, with its Duration, Count and Err.
const StoreCall Outcome = "store_call"

// Reports of the consumer, which are not counted as outcomes.
const (
	Delivered   Outcome = "delivered"    // a message has had a run; Duration is its age when that began
	QueueReport Outcome = "queue_report" // every five seconds; Scope is the queue's name
)

// Outcomes of package inbox, which also reports Conflict, Rejected and Unavailable.
const (
	Committed        Outcome = "committed"         // the work and its marker were committed
	Staged           Outcome = "staged"            // they were written in the caller's transaction, which has yet to commit
	AlreadyCommitted Outcome = "already_committed" // its marker was there, so it did not run
	RolledBack       Outcome = "rolled_back"       // it failed, and a retry will run
)

// Outcomes of the consumer, publisher and token packages.
const (
	Retried       Outcome = "retried"        // a failed message will be tried again
	Deferred      Outcome = "deferred"       // a message that could not start will come back
	DeadLettered  Outcome = "dead_lettered"  // a message was parked
	Confirmed     Outcome = "confirmed"      // the broker has Count messages
	Returned      Outcome = "returned"       // Count messages had no route
	PublishFailed Outcome = "publish_failed" // Count messages were not confirmed
	TokenIssued   Outcome = "token_issued"
	TokenRedeemed Outcome = "token_redeemed"
	TokenRefused  Outcome = "token_refused"
)
