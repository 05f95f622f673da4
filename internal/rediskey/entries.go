package rediskey

import (
	"encoding/binary"
	"slices"
	"time"
)

// The layout of a bucket, which redisstore's bucket.lua writes.
const (
	bucketVersion = 1
	headerSize    = 20
	timeSize      = 6
	entrySize     = FingerprintSize + timeSize
)

// CountLive returns how many keys a bucket remembers, given its value and its time
// to live. It counts none in a value of another format.
func CountLive(bucket []byte, ttl time.Duration) (live int64) {
	if len(bucket) < headerSize || bucket[0] != bucketVersion || (len(bucket)-headerSize)%entrySize != 0 {
		return 0
	}
	now := lastTime(bucket[:headerSize]) - ttl.Milliseconds() // This is the server's clock.
	for entry := range slices.Chunk(bucket[headerSize:], entrySize) {
		if lastTime(entry) > now {
			live++
		}
	}
	return live
}

// lastTime reads the Unix milliseconds with which a header or an entry ends.
func lastTime(b []byte) int64 {
	return int64(binary.BigEndian.Uint64(b[len(b)-8:]) & (1<<(8*timeSize) - 1))
}
