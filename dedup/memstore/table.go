package memstore

import (
	"encoding/binary"
	"time"
)

// tag is the part of an ID's hash that tells it from the others in its shard.
type tag [11]byte

// newTag takes all of low, and the three lowest bytes of high.
func newTag(low, high uint64) tag {
	var sum [16]byte
	binary.LittleEndian.PutUint64(sum[:], low)
	binary.LittleEndian.PutUint64(sum[8:], high)
	return tag(sum[:])
}

// slot is all that is kept of a done key without a result. It is made of bytes
// so that it has no padding, and no pointer for the garbage collector to follow.
type slot struct {
	tag tag
	// stamp holds the expiry, in milliseconds, above the key's length. It is
	// zero in an empty slot.
	stamp [7]byte
}

const (
	keyLenBits = 12
	maxKeyLen  = 1<<keyLenBits - 1
)

// newSlot rounds expires up, so that no record ends early.
func newSlot(tag tag, expires time.Duration, keyLen int) slot {
	millis := uint64(expires/time.Millisecond) + uint64(min(expires%time.Millisecond, 1))
	var stamp [8]byte
	binary.LittleEndian.PutUint64(stamp[:], millis<<keyLenBits|uint64(min(keyLen, maxKeyLen)))
	return slot{tag, [7]byte(stamp[:])}
}

// bits returns the stamp as a number, which it reads as two overlapping halves.
func (s *slot) bits() uint64 {
	return uint64(binary.LittleEndian.Uint32(s.stamp[:])) | uint64(binary.LittleEndian.Uint32(s.stamp[3:]))<<24
}

func (s *slot) empty() bool            { return s.bits() == 0 }
func (s *slot) keyLen() int            { return int(s.bits() & maxKeyLen) }
func (s *slot) expires() time.Duration { return time.Duration(s.bits()>>keyLenBits) * time.Millisecond }

// table is a hash table with linear probing. A Go map doubles as it grows and
// never shrinks, whereas this is resized to be three quarters full, which makes
// 24 bytes for each key.
type table struct {
	slots []slot
	used  int
}

// find returns the index of tag's slot, or else of the empty slot where it
// belongs. The table must have an empty slot.
func (t *table) find(tag *tag) int {
	i := t.home(tag)
	for !t.slots[i].empty() && t.slots[i].tag != *tag {
		i = t.next(i)
	}
	return i
}

// home is where the search for tag starts. Homes are in the order of their
// tags at any size, so a resize goes through memory from one end to the other.
func (t *table) home(tag *tag) int {
	return int(uint64(binary.LittleEndian.Uint32(tag[:])) * uint64(len(t.slots)) >> 32)
}

func (t *table) next(i int) int {
	if i+1 == len(t.slots) {
		return 0
	}
	return i + 1
}

// set fills or replaces the slot that find returned.
func (t *table) set(i int, s slot) {
	if t.slots[i].empty() {
		t.used++
	}
	t.slots[i] = s
}

// remove empties a slot. A search stops at an empty slot, so each later one
// whose search passes the hole is moved back into it.
func (t *table) remove(hole int) {
	for i := t.next(hole); !t.slots[i].empty(); i = t.next(i) {
		if t.steps(t.home(&t.slots[i].tag), i) >= t.steps(hole, i) {
			t.slots[hole] = t.slots[i]
			hole = i
		}
	}
	t.slots[hole] = slot{}
	t.used--
}

// steps is how far a search goes from one index to another.
func (t *table) steps(from, to int) int {
	if to < from {
		to += len(t.slots)
	}
	return to - from
}

// crowded tables are slow to search, and sparse ones waste memory.
func (t *table) crowded() bool { return (t.used+1)*8 > len(t.slots)*7 }
func (t *table) sparse() bool  { return t.used*8 < len(t.slots)*5 }

func (t *table) resize() {
	old := t.slots
	t.slots = make([]slot, t.used*4/3+4)
	for i := range old {
		if !old[i].empty() {
			t.slots[t.find(&old[i].tag)] = old[i]
		}
	}
}
