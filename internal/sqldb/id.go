package sqldb

import (
	"math/rand/v2"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/record"
	"github.com/watermilldedup/watermill-dedup/internal/stableid"
)

// EncodeID returns id as a primary key. It is binary because text collations
// merge keys that differ in case or trailing spaces, and text cannot hold NUL.
func EncodeID(id dedup.ID) []byte {
	return stableid.Append(make([]byte, 0, len(id.Namespace)+len(id.Scope)+len(id.Key)+6), id.Namespace, id.Scope, id.Key)
}

// DecodeID reverses [EncodeID].
func DecodeID(key []byte) (dedup.ID, bool) {
	r := record.Reader{Rest: key}
	id := dedup.ID{Namespace: string(r.Field()), Scope: string(r.Field()), Key: string(r.Field())}
	return id, r.Err == nil && len(r.Rest) == 0
}

// NewStamp returns a random number, never zero, by which a writer can recognise
// its own write.
func NewStamp() int64 { return rand.Int64() | 1 }
