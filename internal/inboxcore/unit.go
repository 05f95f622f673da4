package inboxcore

import (
	"errors"
	"time"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/record"
)

// unit is one unit of work, and what the latest try found out about it.
type unit struct {
	id        dedup.ID
	key       []byte
	sum       record.Sum
	retention time.Duration
	began     time.Time
	pass      *dedup.Pass        // It is nil outside the handlers.
	watch     transactionWatcher // It is the pass, or the context of a plain function.

	finding
}

// transactionWatcher knows whether work has taken watermill-sql's transaction.
type transactionWatcher interface{ TookTransaction() bool }

// finding is what one try found out about a unit.
type finding struct {
	fresh  bool        // The try wrote the unit's marker.
	result []byte      // This is what its work returned, if so.
	found  record.Body // Otherwise, this is the marker that was there.
	err    error       // This is the unit's own failure, which is no other unit's.
	// unguarded is whether its work, in a transaction of ours, also took watermill-sql's.
	// That one commits later or never, so the unit keeps no marker.
	unguarded bool
}

// foundDone notes that another's marker stands for u.
func (u *unit) foundDone(body record.Body) {
	u.found = body
	if u.sum.Differs(body.Sum) {
		u.err = dedup.ErrConflict
	}
}

// busy reports whether u met another's pending marker.
func (u *unit) busy() bool { return errors.Is(u.err, dedup.ErrBusy) }

func keysOf(units []*unit) [][]byte {
	keys := make([][]byte, len(units))
	for i, u := range units {
		keys[i] = u.key
	}
	return keys
}
