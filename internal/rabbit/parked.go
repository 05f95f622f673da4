package rabbit

import (
	"cmp"
	"fmt"
	"hash/crc32"
	"maps"
	"math/rand/v2"
	"strconv"
	"strings"
	"sync"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
)

// The headers that a parked message gains when it is put back in the dead queue.
const (
	headerStamp  = headerPrefix + "stamp"
	headerSeenBy = headerPrefix + "seen-by"
)

// deliveryCountRoom is for the count that a quorum queue adds to a delivery.
const deliveryCountRoom = 32

// Lock is empty. Its consumer is the dedupctl command that is reading the dead queue.
func (q Queues) Lock() string { return q.own() + "lock" }

// Stamp names one parked message, and keeps its rank among those parked in the
// same second. A message gets it when it first leaves the head of the dead queue,
// which messages do in the order in which they came.
type Stamp struct {
	Nanos int64
	Nonce uint32
}

var lastStamp struct {
	sync.Mutex
	nanos int64
}

// NewStamp returns a stamp that ranks after all that this process has made.
func NewStamp() Stamp {
	lastStamp.Lock()
	defer lastStamp.Unlock()
	lastStamp.nanos = max(lastStamp.nanos+1, time.Now().UnixNano())
	return Stamp{lastStamp.nanos, rand.Uint32()}
}

// ParseStamp reverses [Stamp.String], and reports whether text is a stamp.
func ParseStamp(text string) (Stamp, bool) {
	first, second, _ := strings.Cut(text, "-")
	nanos, nanosErr := strconv.ParseInt(first, 10, 64)
	nonce, nonceErr := strconv.ParseUint(second, 16, 32)
	if nanosErr != nil || nonceErr != nil {
		return Stamp{}, false
	}
	return Stamp{nanos, uint32(nonce)}, true
}

func (s Stamp) String() string { return fmt.Sprintf("%d-%08x", s.Nanos, s.Nonce) }

// Revised returns the stamp of a message with the given content, which is to take the
// place of the one that has s. It has the same rank, and is the same each time, so
// that an import can tell what it has done before. Without s, it is a new stamp.
func (s Stamp) Revised(content string) Stamp {
	if s == (Stamp{}) {
		return NewStamp()
	}
	// The low bit makes sure that it differs from s.
	s.Nonce ^= crc32.ChecksumIEEE([]byte(content)) | 1
	return s
}

// Parked is a message in a dead queue.
type Parked struct {
	// Message is as it first came to the queue that is consumed.
	Message amqp.Delivery
	History
	Stamp  Stamp
	SeenBy string // the reader that last put it back
}

// ReadParked reads a delivery from the dead queue, be it the consumer or the
// broker that parked it.
func (q Queues) ReadParked(d amqp.Delivery) Parked {
	p := Parked{SeenBy: Text(d.Headers[headerSeenBy])}
	p.Stamp, _ = ParseStamp(Text(d.Headers[headerStamp]))
	death := lastDeath(d.Headers)
	_, copied := d.Headers[headerAttempts]
	if copied {
		p.History = q.Restore(&d)
	} else {
		d.Headers = maps.Clone(d.Headers)
		d.Exchange, d.RoutingKey = Text(death["exchange"]), ""
		if keys, _ := death["routing-keys"].([]any); len(keys) > 0 {
			d.RoutingKey = Text(keys[0])
		}
		d.Expiration = cmp.Or(d.Expiration, Text(death["original-expiration"]))
		restoreSetAside(&d)
		q.forgetDelays(d.Headers)
	}
	if p.ParkedAt.IsZero() && death != nil {
		p.Reason = "dead-lettered by the broker: " + Text(death["reason"])
		// A later year has no form in RFC 3339.
		if at, _ := death["time"].(time.Time); at.Unix() > 0 && at.UTC().Year() <= 9999 {
			p.ParkedAt = at
		}
	}
	p.ParkedAt = p.ParkedAt.UTC()
	maps.DeleteFunc(d.Headers, func(name string, _ any) bool { return isOurs(name) || droppedFromCopies(name) })
	p.Message = d
	return p
}

func isOurs(header string) bool { return strings.HasPrefix(header, headerPrefix) }

// lastDeath returns what the broker noted when it last dead-lettered a message, or nil.
func lastDeath(headers amqp.Table) amqp.Table {
	if entries, _ := headers[deaths].([]any); len(entries) > 0 {
		death, _ := entries[0].(amqp.Table)
		return death
	}
	reason := cmp.Or(Text(headers["x-last-death-reason"]), Text(headers["x-first-death-reason"]))
	if reason == "" {
		return nil
	}
	return amqp.Table{"reason": reason}
}

// restoreSetAside moves back whatever a copy without a history keeps in headers,
// which d must not share, and leaves the rest of d as it is.
func restoreSetAside(d *amqp.Delivery) {
	_, routed := d.Headers[headerRoutingKey]
	_, exchanged := d.Headers[headerExchange]
	before := *d
	restoreRoute(d)
	if !routed && !exchanged {
		d.Exchange, d.RoutingKey = before.Exchange, before.RoutingKey
	}
	d.Expiration = cmp.Or(d.Expiration, before.Expiration)
	d.UserId = cmp.Or(d.UserId, before.UserId)
}

// PutBack returns a delivery from the dead queue addressed to the end of that
// queue, and its stamp. The copy also notes the reader, if one is named. A message
// with no room for those in a frame goes without, and its stamp is zero.
func (q Queues) PutBack(d *amqp.Delivery, reader string, frameSize int) (*Outgoing, Stamp) {
	out := BareCopy(d, q.Dead())
	dropUnlessItFits := func(header string) {
		if out.Fit(frameSize-deliveryCountRoom) != nil {
			delete(out.Headers, header)
		}
	}
	noteIfItFits := func(header, value string) {
		out.note(header, value)
		dropUnlessItFits(header)
	}
	// These take more room as headers, and a message past the frame could not be read again.
	for _, header := range [...]string{headerPriority, headerExpiration, headerUserID, headerCC} {
		dropUnlessItFits(header)
	}
	if _, stamped := ParseStamp(Text(out.Headers[headerStamp])); !stamped {
		noteIfItFits(headerStamp, NewStamp().String())
	}
	if reader != "" {
		noteIfItFits(headerSeenBy, reader)
	}
	stamp, _ := ParseStamp(Text(out.Headers[headerStamp]))
	return out, stamp
}

// NamesReader reports whether a copy from [Queues.PutBack] had room to note its reader.
func NamesReader(out *Outgoing) bool { return out.Headers[headerSeenBy] != nil }

// Park reverses [Queues.ReadParked].
func (q Queues) Park(p Parked) *Outgoing {
	out := Copy(&p.Message, p.History, q.Dead())
	out.setPriorityAside()
	out.note(headerStamp, p.Stamp.String())
	out.Spare = deliveryCountRoom
	return out
}
