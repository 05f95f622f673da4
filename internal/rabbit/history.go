package rabbit

import (
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
)

// The headers that a retried or parked copy gains, described in
// docs/formats.md. They hold text, which any Watermill marshaler can read.
const (
	headerPrefix     = "x-dedup-"
	headerAttempts   = headerPrefix + "attempts"
	headerReturns    = headerPrefix + "returns"
	headerCrashes    = headerPrefix + "crashes"
	headerReason     = headerPrefix + "reason"
	headerParkedAt   = headerPrefix + "parked-at"
	headerExchange   = headerPrefix + "exchange"
	headerRoutingKey = headerPrefix + "routing-key"
	headerExpiration = headerPrefix + "expiration"
	headerUserID     = headerPrefix + "user-id"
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

// Queues names the queues that serve a queue.
type Queues string

// Dead holds parked messages.
func (q Queues) Dead() string { return string(q) + ".dead" }

// Retry holds messages that are due for another try.
func (q Queues) Retry() string { return string(q) + ".retry" }

// Delay holds messages for d, and then passes them to Retry.
func (q Queues) Delay(d time.Duration) string { return q.Retry() + "." + d.String() }

// Suspect holds messages that may be crashing their consumers.
func (q Queues) Suspect() string { return string(q) + ".suspect" }

// History is what has happened to a message. The broker's own counts do not
// survive a copy, so it is kept in headers.
type History struct {
	Attempts int // runs that failed
	Returns  int // times that it went back to the broker unacknowledged
	Crashes  int // of those, the times that it was the only suspect in hand
	Reason   string
	ParkedAt time.Time
}

// Copy returns d, with its history, addressed to queue. Whatever would act
// again on being published moves to a header: an expiration would drop the
// copy, CC would route it, and user_id would have it refused.
func Copy(d *amqp.Delivery, h History, queue string) *Outgoing {
	out := BareCopy(d, queue)
	maps.DeleteFunc(out.Headers, func(name string, _ any) bool { return strings.HasPrefix(name, headerPrefix) })
	out.Headers[headerAttempts] = strconv.Itoa(h.Attempts)
	set := func(name, value string) {
		if value != "" && value != "0" {
			out.Headers[name] = value
		}
	}
	set(headerReturns, strconv.Itoa(h.Returns))
	set(headerCrashes, strconv.Itoa(h.Crashes))
	set(headerReason, strings.ToValidUTF8(h.Reason[:min(len(h.Reason), maxReason)], "?"))
	if !h.ParkedAt.IsZero() {
		set(headerParkedAt, h.ParkedAt.UTC().Format(time.RFC3339))
	}
	for name, value := range map[string]string{
		headerExchange: d.Exchange, headerRoutingKey: d.RoutingKey, headerExpiration: d.Expiration, headerUserID: d.UserId,
	} {
		if value != "" {
			out.Headers[name] = value
		}
	}
	if cc, ok := d.Headers["CC"]; ok {
		out.Headers[headerCC] = cc
	}
	return out
}

// BareCopy returns d addressed to queue, with no header added, and without
// whatever would act again on being published.
func BareCopy(d *amqp.Delivery, queue string) *Outgoing {
	headers := make(amqp.Table, len(d.Headers)+4)
	maps.Copy(headers, d.Headers)
	for _, name := range [...]string{"CC", "BCC", DeliveryCount, "x-acquired-count"} {
		delete(headers, name)
	}
	return &Outgoing{Key: queue, Publishing: amqp.Publishing{
		Headers: headers, Body: d.Body, DeliveryMode: amqp.Persistent,
		ContentType: d.ContentType, ContentEncoding: d.ContentEncoding, Priority: d.Priority,
		CorrelationId: d.CorrelationId, ReplyTo: d.ReplyTo, MessageId: d.MessageId,
		Timestamp: d.Timestamp, Type: d.Type, AppId: d.AppId,
	}}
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
	h := History{Attempts: count(headerAttempts), Returns: count(headerReturns), Crashes: count(headerCrashes), Reason: take(headerReason)}
	h.ParkedAt, _ = time.Parse(time.RFC3339, take(headerParkedAt))
	d.Exchange, d.RoutingKey = take(headerExchange), take(headerRoutingKey)
	d.Expiration, d.UserId = take(headerExpiration), take(headerUserID)
	if cc, ok := d.Headers[headerCC]; ok {
		d.Headers["CC"] = cc
		delete(d.Headers, headerCC)
	}
	q.forgetDelays(d.Headers)
	return h
}

// forgetDelays removes what the broker wrote when the message left a delay queue.
func (q Queues) forgetDelays(headers amqp.Table) {
	ours := func(queue any) bool { return strings.HasPrefix(Text(queue), q.Retry()) }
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
		if headers[deaths] = entries; len(entries) == 0 {
			delete(headers, deaths)
		}
	}
}
