package redisstore

import (
	"encoding/hex"
	"fmt"
	"strings"

	"github.com/watermilldedup/watermill-dedup/dedup"
)

// A value is "c1:<owner>:<data>" while claimed and "d1:<owner>:<data>" once
// done. A done record with no data, which is most of them, is bareDone: Redis
// stores a small integer for free, and no other program is likely to pick it.
const (
	claimedTag = "c1:"
	doneTag    = "d1:"
	bareDone   = "7301"
	headLen    = len(claimedTag) + 2*len(dedup.Owner{}) + 1
)

var errForeign = fmt.Errorf("%w: Redis holds a value that is not a record of this release", dedup.ErrCorrupt)

func encode(tag string, owner dedup.Owner, data []byte) string {
	var head [headLen]byte
	copy(head[:], tag)
	hex.Encode(head[len(tag):], owner[:])
	head[headLen-1] = ':'

	var value strings.Builder
	value.Grow(headLen + len(data))
	value.Write(head[:])
	value.Write(data)
	return value.String()
}

// bareCompletion reports whether op leaves bareDone, or an entry in a bucket.
func bareCompletion(op *dedup.Op) bool { return op.Verb == dedup.Complete && len(op.Data) == 0 }

// valueOf returns what op would write, if anything, as a command's argument.
func valueOf(op *dedup.Op) any {
	switch {
	case op.Verb == dedup.Claim:
		return encode(claimedTag, op.Owner, op.Data)
	case bareCompletion(op):
		return bareDone
	case op.Verb != dedup.Complete:
		return ""
	}
	return encode(doneTag, op.Owner, op.Data)
}

// decode returns the reply to an operation that found value.
func decode(value string) dedup.Reply {
	record := dedup.Record{State: dedup.Done}
	switch {
	case value == bareDone:
		return dedup.Reply{Record: record}
	case len(value) < headLen || value[headLen-1] != ':':
		return dedup.Reply{Err: errForeign}
	case strings.HasPrefix(value, claimedTag):
		record.State = dedup.Claimed
	case !strings.HasPrefix(value, doneTag):
		return dedup.Reply{Err: errForeign}
	}
	if _, err := hex.Decode(record.Owner[:], []byte(value[len(claimedTag):headLen-1])); err != nil {
		return dedup.Reply{Err: errForeign}
	}
	if len(value) > headLen {
		record.Data = []byte(value[headLen:])
	}
	return dedup.Reply{Record: record}
}
