package rabbit

import (
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/watermilldedup/watermill-dedup/internal/stableid"
)

// The headers that a retried or parked copy gains, described in
// docs/formats.md. They hold text, which any Watermill marshaler can read.
const (
	headerPrefix     = "x-dedup-"
	headerAttempts   = headerPrefix + "attempts"
	headerReturns    = headerPrefix + "returns"
	headerCrashes    = headerPrefix + "crashes"
	headerReason     = headerPrefix + "reason"
	headerPardons    = headerPrefix + "pardons"
	headerFailedAt   = headerPrefix + "failed-at"
	headerDue        = headerPrefix + "due"
	headerLookEvery  = headerPrefix + "look-every"
	headerLookedAt   = headerPrefix + "looked-at"
	headerTrace      = headerPrefix + "trace"
	headerParkedAt   = headerPrefix + "parked-at"
	headerExchange   = headerPrefix + "exchange"
	headerRoutingKey = headerPrefix + "routing-key"
	headerExpiration = headerPrefix + "expiration"
	headerUserID     = headerPrefix + "user-id"
	headerPriority   = headerPrefix + "priority"
	headerCC         = headerPrefix + "cc"
)

// Headers that the broker writes.
const (
	DeliveryCount = "x-delivery-count"
	deaths        = "x-death"
)

const maxReason = 1024

// HistoryRoom is the most that a copy's headers can grow by.
const HistoryRoom = 4 << 10

// History is what has happened to a message. The broker's own counts do not
// survive a copy, so it is kept in headers.
type History struct {
	Attempts int // runs that failed
	Returns  int // times that it came back unacknowledged from a queue of ours
	Crashes  int // of those, the times that it was the only suspect in hand
	Reason   string
	ParkedAt time.Time

	// The rest steers a message that is still on its way. A parked one has none of it.
	Pardons   int           // times that it was let out of the suspects' queue untried
	FailedAt  time.Time     // when its first failed run began
	Due       time.Time     // it must not run before
	LookEvery time.Duration // how often it looks at its key until then; zero for never
	LookedAt  time.Time     // when it last did
	Trace     string        // the traceparent that its first run gave it, if it came with none
	Waited    time.Duration // in the consumer's hand; no copy has it
}

// Copy returns d, with its history and its original route, addressed to queue.
func Copy(d *amqp.Delivery, h History, queue string) *Outgoing {
	out := copyOf(d, queue, func(name string) bool { return strings.HasPrefix(name, headerPrefix) })
	out.Headers[headerAttempts] = strconv.Itoa(h.Attempts)
	out.note(headerReason, strings.ToValidUTF8(h.Reason[:min(len(h.Reason), maxReason)], "?"))
	out.note(headerExchange, d.Exchange)
	out.note(headerRoutingKey, d.RoutingKey)
	out.noteNumber(headerReturns, int64(h.Returns))
	out.noteNumber(headerCrashes, int64(h.Crashes))
	if !h.ParkedAt.IsZero() {
		out.note(headerParkedAt, h.ParkedAt.UTC().Format(time.RFC3339))
		return out
	}
	out.setPriorityAside()
	out.note(headerTrace, h.Trace[:min(len(h.Trace), MaxName)])
	out.noteNumber(headerPardons, int64(h.Pardons))
	out.noteNumber(headerFailedAt, h.FailedAt.UnixMilli())
	out.noteNumber(headerDue, h.Due.Add(time.Millisecond-1).UnixMilli()) // Rounding down would make it early.
	out.noteNumber(headerLookEvery, h.LookEvery.Milliseconds())
	out.noteNumber(headerLookedAt, h.LookedAt.UnixMilli())
	return out
}

// BareCopy returns d addressed to queue, with whatever history it has.
func BareCopy(d *amqp.Delivery, queue string) *Outgoing {
	out := copyOf(d, queue, func(string) bool { return false })
	out.setPriorityAside()
	return out
}

// FreshCopy returns a parked message addressed to queue, with its original route
// and without its history.
func FreshCopy(d *amqp.Delivery, queue string) *Outgoing {
	original := Queues(queue).ReadParked(*d).Message
	out := copyOf(&original, queue, isOurs)
	out.note(headerExchange, original.Exchange)
	out.note(headerRoutingKey, original.RoutingKey)
	return out
}

// setPriorityAside keeps a copy from overtaking others. From RabbitMQ 4.0 it would
// hold up those that are due in a wait queue, break the order of a partition, and in
// the dead queue come round again before the rest had been seen.
func (o *Outgoing) setPriorityAside() {
	o.noteNumber(headerPriority, int64(o.Priority))
	o.Priority = 0
}

// takePriority removes and returns the priority that was set aside, or else returns current.
func takePriority(headers amqp.Table, current uint8) uint8 {
	priority, err := strconv.ParseUint(Text(headers[headerPriority]), 10, 8)
	delete(headers, headerPriority)
	if err != nil {
		return current
	}
	return uint8(priority)
}

// copyOf moves to headers whatever would act again on being published: an
// expiration would drop the copy, CC would route it, and user_id would have it
// refused.
func copyOf(d *amqp.Delivery, queue string, omit func(header string) bool) *Outgoing {
	out := &Outgoing{Key: queue, Publishing: amqp.Publishing{
		Headers: make(amqp.Table, len(d.Headers)+4), Body: d.Body, DeliveryMode: amqp.Persistent,
		ContentType: d.ContentType, ContentEncoding: d.ContentEncoding, Priority: d.Priority,
		CorrelationId: d.CorrelationId, ReplyTo: d.ReplyTo, MessageId: d.MessageId,
		Timestamp: d.Timestamp, Type: d.Type, AppId: d.AppId,
	}}
	for name, value := range d.Headers {
		switch {
		case name == "CC":
			out.Headers[headerCC] = value
		case !droppedFromCopies(name) && !omit(name):
			out.Headers[name] = value
		}
	}
	out.note(headerExpiration, d.Expiration)
	out.note(headerUserID, d.UserId)
	return out
}

func (o *Outgoing) note(header, value string) {
	if value != "" {
		o.Headers[header] = value
	}
}

// noteNumber leaves out a zero, and the zero time.
func (o *Outgoing) noteNumber(header string, value int64) {
	if value > 0 {
		o.Headers[header] = strconv.FormatInt(value, 10)
	}
}

// Restore reverses [Copy]: it makes d look as it first came from q, and returns
// its history.
func (q Queues) Restore(d *amqp.Delivery) History {
	if _, copied := d.Headers[headerAttempts]; !copied {
		return History{}
	}
	d.Headers = maps.Clone(d.Headers)
	take := func(name string) string {
		defer delete(d.Headers, name)
		return Text(d.Headers[name])
	}
	count := func(name string) int {
		n, _ := strconv.ParseUint(take(name), 10, 30)
		return int(n)
	}
	instant := func(name string) time.Time {
		millis, err := strconv.ParseInt(take(name), 10, 64)
		if err != nil {
			return time.Time{}
		}
		return time.UnixMilli(millis)
	}
	h := History{
		Attempts: count(headerAttempts), Returns: count(headerReturns), Crashes: count(headerCrashes), Reason: take(headerReason),
		Pardons: count(headerPardons), FailedAt: instant(headerFailedAt), Due: instant(headerDue),
		LookEvery: time.Duration(count(headerLookEvery)) * time.Millisecond, LookedAt: instant(headerLookedAt), Trace: take(headerTrace),
	}
	h.ParkedAt, _ = time.Parse(time.RFC3339, take(headerParkedAt))
	restoreRoute(d)
	q.forgetDelays(d.Headers)
	return h
}

// RestoreReplayed reverses [FreshCopy], if that made d.
func RestoreReplayed(d *amqp.Delivery) {
	if d.Exchange != "" {
		return
	}
	for _, header := range [...]string{headerRoutingKey, headerExchange, headerExpiration, headerUserID, headerCC} {
		if _, setAside := d.Headers[header]; setAside {
			d.Headers = maps.Clone(d.Headers)
			restoreSetAside(d)
			return
		}
	}
}

// restoreRoute moves back what a copy keeps in headers, which d must not share.
func restoreRoute(d *amqp.Delivery) {
	for header, field := range map[string]*string{
		headerExchange: &d.Exchange, headerRoutingKey: &d.RoutingKey, headerExpiration: &d.Expiration, headerUserID: &d.UserId,
	} {
		*field = Text(d.Headers[header])
		delete(d.Headers, header)
	}
	d.Priority = takePriority(d.Headers, d.Priority)
	if cc, ok := d.Headers[headerCC]; ok {
		d.Headers["CC"] = cc
		delete(d.Headers, headerCC)
	}
}

// IdentityOf returns a hash of what the producer sent, which is the same for every
// delivery and restored copy of one message. It is not stored.
func IdentityOf(d *amqp.Delivery) string {
	parts := []string{d.MessageId, d.CorrelationId, d.Type, string(d.Body)}
	for _, name := range slices.Sorted(maps.Keys(d.Headers)) {
		if !droppedFromCopies(name) && !IsDeathHeader(name) && !strings.HasPrefix(name, headerPrefix) {
			parts = append(parts, name, Text(d.Headers[name]))
		}
	}
	return stableid.UUID(parts...)
}

// IsDeathHeader reports whether the broker writes this header when it dead-letters a message.
func IsDeathHeader(name string) bool {
	return name == deaths || strings.HasPrefix(name, "x-first-death-") || strings.HasPrefix(name, "x-last-death-")
}

func droppedFromCopies(name string) bool {
	return name == "BCC" || name == DeliveryCount || name == "x-acquired-count"
}

// forgetDelays removes what the broker wrote when the message left a delay queue.
func (q Queues) forgetDelays(headers amqp.Table) {
	ours := func(queue any) bool { return strings.HasPrefix(Text(queue), q.own()) }
	for _, prefix := range [...]string{"x-first-death-", "x-last-death-"} {
		if ours(headers[prefix+"queue"]) {
			delete(headers, prefix+"queue")
			delete(headers, prefix+"reason")
			delete(headers, prefix+"exchange")
		}
	}
	if entries, ok := headers[deaths].([]any); ok {
		entries = slices.DeleteFunc(slices.Clone(entries), func(entry any) bool {
			death, _ := entry.(amqp.Table)
			return ours(death["queue"])
		})
		headers[deaths] = entries
		if len(entries) == 0 {
			delete(headers, deaths)
		}
	}
}
