package inboxcore

import (
	"math"
	"time"
)

// pendingPrefix is the byte in front of a pending marker's data. It is the version
// of no record, so a release that ignores the stamp's sign refuses the marker, and
// does not take its work for done.
const pendingPrefix = 0

// pendingStamp returns the stamp of a pending marker whose lease ends early before
// its expiry. It is negative, as no other stamp is. Negated, its upper half is
// early in seconds, and its lower half is that of the final stamp.
//
// The lease is not kept in expires_at because that column has an index, which
// every seal would then have to change.
func pendingStamp(final int64, early time.Duration) int64 {
	seconds := min(max(int64(early/time.Second), 0), math.MaxInt32)
	return -(seconds<<32 | final&math.MaxUint32)
}

// earlyBy returns how long before its expiry a pending marker's lease ends.
func earlyBy(stamp int64) time.Duration { return time.Duration(-stamp>>32) * time.Second }
