package inboxcore

import (
	"math"
	"time"

	"github.com/watermilldedup/watermill-dedup/internal/record"
)

// A record's data starts with its version. No record has pendingVersion, so a
// release that ignores the stamp's sign refuses a pending marker, and does not
// take its work for done.
const (
	pendingVersion = 0
	recordVersion  = 1
)

// pendingData returns body as a pending marker stores it.
func pendingData(body record.Body) []byte {
	data := sealedData(body)
	data[0] = pendingVersion
	return data
}

// sealedData returns body's stored form, with a header even if it is empty. A seal
// then keeps the row's length, which lets InnoDB change the row in place.
func sealedData(body record.Body) []byte {
	if data := body.Encode(); len(data) > 0 {
		return data
	}
	return []byte{recordVersion, 0}
}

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
