package dedup

import (
	"context"
	"time"
)

// Store keeps records and makes atomic transitions on them, timed by its own
// clock. Waiting, retrying and batching are the Guard's job. Package storetest
// checks an implementation.
//
// A store may also be a [Validator], a [BoundedStore] or an [InProcessStore].
type Store interface {
	// Apply performs ops and returns one reply for each, in the same order.
	//
	// Each operation is atomic; the batch need not be. Operations in a batch
	// are concurrent: they may take effect in any order, and several may name
	// one ID. Apply is called from many goroutines.
	//
	// An error, for the batch or in a reply, means that the operation may or
	// may not have happened. Every operation is safe to repeat.
	//
	// Nobody modifies a Data slice once it has been passed in or returned, so
	// either side may keep it. The ops slice itself is reused after Apply.
	Apply(ctx context.Context, ops []Op) ([]Reply, error)
}

// Validator is a [Store] that lets [New] refuse it if it was set up wrongly.
type Validator interface {
	Validate() error
}

// BoundedStore is a [Store] that may have timeouts of its own.
type BoundedStore interface {
	// Bounded promises that Apply returns within seconds of its context's end.
	// A caller who is alone then calls it directly, which is quicker.
	Bounded() bool
}

// InProcessStore is a [Store] that may need no network.
type InProcessStore interface {
	// InProcess promises that Apply never blocks. Every caller then calls it
	// directly, and nothing is batched.
	InProcess() bool
}

// Verb is the kind of an [Op]. An expired record is absent to all of them.
type Verb uint8

const (
	// Claim applies if the record is absent or claimed by Owner, and leaves it
	// claimed by Owner with Data for TTL. Otherwise it returns the record.
	Claim Verb = iota + 1
	// Renew applies if the record is claimed by Owner, and gives it TTL to live.
	Renew
	// Complete applies if the record is absent or is Owner's, claimed or done,
	// and leaves it done with Data for TTL. A done record without Data has no
	// owner; any Complete without Data applies to it.
	Complete
	// Release applies if the record is claimed by Owner, and deletes it.
	Release
	// Read never applies. It returns the record with its remaining TTL.
	Read
	// Forget applies if the record is done or unreadable, and deletes it.
	Forget
)

// Op is one operation on one record.
type Op struct {
	Verb  Verb
	ID    ID
	Owner Owner
	TTL   time.Duration // at least a millisecond; rounded up to the store's resolution
	Data  []byte        // opaque to the store; nil and empty are the same
}

// Reply is the result of an [Op].
type Reply struct {
	// Applied reports whether the operation's condition held.
	Applied bool
	// Record is set by Read, and by a Claim that did not apply.
	Record Record
	// Err fails this operation alone. It wraps [ErrCorrupt] if the store holds
	// something under the ID that is not a record.
	Err error
}

// Record is what a store holds under an [ID].
type Record struct {
	State State
	Owner Owner
	Data  []byte
	TTL   time.Duration // time left; only Read must set it, zero is unknown
}

// Owner is the random token of one attempt. It is never zero.
type Owner [16]byte

// State is a record's place in its life: absent, then claimed, then done.
type State uint8

// The states of a record.
const (
	Absent State = iota
	Claimed
	Done
)

// String returns "absent", "claimed" or "done".
func (s State) String() string {
	switch s {
	case Claimed:
		return "claimed"
	case Done:
		return "done"
	default:
		return "absent"
	}
}
