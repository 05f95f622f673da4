package memstore

import (
	"maps"
	"math"
	"sync"
	"time"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/transition"
)

// never is the last whole millisecond on a Store's clock.
const never = math.MaxInt64 / time.Millisecond * time.Millisecond

// shard holds the records whose hashes start with one byte. Each shard is locked,
// resized and swept by itself, which keeps every pause short.
type shard struct {
	mu          sync.Mutex
	table       table           // has a slot for every record
	details     map[tag]*detail // for claims, and for done records with data
	mostDetails int             // the size that the map has grown to
	soonest     time.Duration   // no record expires before this
}

// detail is the part of a record that does not fit in its slot.
type detail struct {
	state dedup.State
	owner dedup.Owner
	data  []byte
}

// apply performs op on the record with the given tag. Its only error is ErrFull.
func (h *shard) apply(s *Store, tag tag, op *dedup.Op) dedup.Reply {
	h.mu.Lock()
	defer h.mu.Unlock()
	now := s.now()
	if h.table.crowded() {
		h.table.resize()
	}
	i := h.table.find(&tag)
	if slot := &h.table.slots[i]; !slot.empty() && slot.expires() <= now {
		h.remove(s.quota, i)
		i = h.table.find(&tag)
	}

	found := h.read(i, now)
	reply, next := transition.Apply(found, *op)
	switch {
	case !reply.Applied:
	case next.State == dedup.Absent:
		h.remove(s.quota, i)
	case found.State == dedup.Absent && !s.quota.admit():
		return dedup.Reply{Err: ErrFull}
	default:
		slot := newSlot(tag, now+min(next.TTL, never-now), len(op.ID.Key))
		h.write(i, slot, next)
		s.quota.bytes.Add(s.quota.cost(slot.keyLen(), next) - s.quota.cost(slot.keyLen(), found))
		s.sweeper.schedule(slot.expires(), now)
	}
	return reply
}

// read returns the record in slot i, even if it has expired.
func (h *shard) read(i int, now time.Duration) dedup.Record {
	slot := &h.table.slots[i]
	if slot.empty() {
		return dedup.Record{}
	}
	// The time left is in whole milliseconds, which hides that the expiry was rounded up.
	left := max((slot.expires() - now).Truncate(time.Millisecond), time.Millisecond)
	if d := h.details[slot.tag]; d != nil {
		return dedup.Record{State: d.state, Owner: d.owner, Data: d.data, TTL: left}
	}
	return dedup.Record{State: dedup.Done, TTL: left}
}

func (h *shard) write(i int, slot slot, record dedup.Record) {
	h.table.set(i, slot)
	h.soonest = min(h.soonest, slot.expires())
	if !needsDetail(record) {
		delete(h.details, slot.tag)
		return
	}
	if h.details == nil {
		h.details = map[tag]*detail{}
	}
	h.details[slot.tag] = &detail{record.State, record.Owner, record.Data}
	h.mostDetails = max(h.mostDetails, len(h.details))
}

func needsDetail(record dedup.Record) bool {
	return record.State == dedup.Claimed || len(record.Data) > 0
}

func (h *shard) remove(q *quota, i int) {
	slot := &h.table.slots[i]
	q.release(q.cost(slot.keyLen(), h.read(i, 0)))
	delete(h.details, slot.tag)
	h.table.remove(i)
}

// sweep removes the expired records, gives back the memory that they took, and
// returns when the next may expire.
func (h *shard) sweep(s *Store) time.Duration {
	h.mu.Lock()
	defer h.mu.Unlock()
	now := s.now()
	if now < h.soonest {
		return h.soonest
	}
	h.soonest = never
	for i := range h.table.slots {
		slot := &h.table.slots[i]
		for !slot.empty() && slot.expires() <= now {
			h.remove(s.quota, i) // This may move another record into the slot.
		}
		if !slot.empty() {
			h.soonest = min(h.soonest, slot.expires())
		}
	}

	if h.table.sparse() {
		h.table.resize()
	}
	if len(h.details) < h.mostDetails/2 {
		h.details = maps.Collect(maps.All(h.details)) // A clone would be as large as the original.
		h.mostDetails = len(h.details)
	}
	return h.soonest
}
