package policy

import (
	"slices"
	"time"

	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
)

// ShortestWait is the delay of the one wait queue that every queue has. It is
// how late a message can be.
const ShortestWait = time.Second

// LongWaits are the delays of wait queues that only make long waits cheaper.
func LongWaits() []time.Duration {
	return []time.Duration{30 * time.Second, 10 * time.Minute, 6 * time.Hour}
}

// NextHop returns the delay of the wait queue that a copy goes to next, or zero
// if it is due or must look at its key. Waits is sorted, and holds ShortestWait.
//
// A queue holds all its messages equally long, as they expire only at its head.
// So any delay is made of hops: the longest that does not overshoot, again and again.
func NextHop(waits []time.Duration, h rabbit.History, now time.Time) time.Duration {
	left := h.Due.Sub(now)
	if h.LookEvery > 0 {
		left = min(left, h.LookedAt.Add(h.LookEvery).Sub(now))
	}
	if left <= 0 {
		return 0
	}
	i, exact := slices.BinarySearch(waits, left)
	if exact || left < ShortestWait {
		return waits[i] // One hop that overshoots a little beats many tiny ones.
	}
	return waits[i-1]
}

// lookIsDue is true well before a look must come, which spares the many short
// hops that would end just in time.
func lookIsDue(h rabbit.History, now time.Time) bool {
	return h.LookEvery > 0 && now.Sub(h.LookedAt) >= h.LookEvery/2
}
