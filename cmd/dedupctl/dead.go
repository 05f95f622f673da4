package main

import (
	"fmt"
	"maps"
	"slices"
	"time"
	"unicode/utf8"

	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
)

const (
	// maxShown bounds how many messages with one ID are shown.
	maxShown = 10
	// defaultListed is how many messages are listed without --limit.
	defaultListed = 1000
)

type deadQueue struct {
	Queue rabbit.Queues `arg:"" help:"The queue that is consumed; its parked messages are in QUEUE.dead."`
}

// letter is a parked message as list and show print it.
type letter struct {
	ID       string    `json:"id"`
	Attempts int       `json:"attempts"`
	ParkedAt time.Time `json:"parked_at,omitzero"`
	Reason   string    `json:"reason"`
	Bytes    int       `json:"bytes"`

	Type       string `json:"type,omitempty"`
	RoutingKey string `json:"routing_key,omitempty"`

	Properties map[string]string `json:"properties,omitempty"`
	Headers    map[string]string `json:"headers,omitempty"`
	Body       string            `json:"body,omitempty"`
	BinaryBody []byte            `json:"body_base64,omitempty"`

	place place
}

func briefLetter(m *parked) letter {
	return letter{
		ID: m.id(), Attempts: m.Attempts, ParkedAt: m.ParkedAt, Reason: m.Reason, Bytes: len(m.Message.Body),
		Type: m.Message.Type, RoutingKey: m.Message.RoutingKey, place: m.place(),
	}
}

func timeCell(t time.Time) string {
	if t.IsZero() {
		return "-"
	}
	return t.Format(time.RFC3339)
}

type deadList struct {
	deadQueue
	selection
}

func (c *deadList) Run(a *app) error {
	if err := c.check(); err != nil {
		return err
	}
	oldest := newOldest(c.limitOr(defaultListed), func(l letter) place { return l.place })
	total := 0
	if err := a.look(c.Queue, func(m *parked) {
		if c.matches(m) {
			total++
			oldest.add(briefLetter(m))
		}
	}); err != nil {
		return err
	}
	letters := oldest.sorted()
	rows := [][]string{{"ID", "ATTEMPTS", "PARKED", "BYTES", "REASON"}}
	for _, l := range letters {
		rows = append(rows, []string{shorten(l.ID, rabbit.MaxName), fmt.Sprint(l.Attempts), timeCell(l.ParkedAt), fmt.Sprint(l.Bytes), shorten(l.Reason, 100)})
	}
	if total > len(letters) {
		defer fmt.Fprintf(a.log, "%d of %d are shown; raise --limit for more\n", len(letters), total)
	}
	return a.print(letters, rows...)
}

type deadShow struct {
	deadQueue
	ID string `arg:"" help:"The message's ID; \"\" for those that have none."`
}

func (c *deadShow) Run(a *app) error {
	var letters []letter
	var rows [][]string
	if err := a.look(c.Queue, func(m *parked) {
		if m.id() == c.ID && len(letters) < maxShown {
			l := fullLetter(m)
			letters = append(letters, l)
			if len(rows) > 0 {
				rows = append(rows, nil)
			}
			rows = append(rows, l.rows()...)
		}
	}); err != nil {
		return err
	}
	if len(letters) == 0 {
		return exit(exitNo, "no message in %s has that ID", c.Queue.Dead())
	}
	return a.print(letters, rows...)
}

func fullLetter(m *parked) letter {
	l, d := briefLetter(m), m.Message
	l.Properties = map[string]string{
		"exchange": d.Exchange, "routing_key": d.RoutingKey, "content_type": d.ContentType, "content_encoding": d.ContentEncoding,
		"correlation_id": d.CorrelationId, "reply_to": d.ReplyTo, "expiration": d.Expiration, "type": d.Type, "user_id": d.UserId, "app_id": d.AppId,
	}
	if !d.Timestamp.IsZero() {
		l.Properties["timestamp"] = rabbit.Text(d.Timestamp)
	}
	if d.Priority > 0 {
		l.Properties["priority"] = fmt.Sprint(d.Priority)
	}
	maps.DeleteFunc(l.Properties, func(_, value string) bool { return value == "" })
	l.Headers = map[string]string{}
	for name, value := range d.Headers {
		l.Headers[name] = rabbit.Text(value)
	}
	if utf8.Valid(d.Body) {
		l.Body = string(d.Body)
	} else {
		l.BinaryBody = d.Body
	}
	return l
}

func (l letter) rows() [][]string {
	rows := [][]string{{"id", l.ID}, {"reason", l.Reason}, {"attempts", fmt.Sprint(l.Attempts)}, {"parked", timeCell(l.ParkedAt)}}
	for _, name := range slices.Sorted(maps.Keys(l.Properties)) {
		rows = append(rows, []string{name, l.Properties[name]})
	}
	for _, name := range slices.Sorted(maps.Keys(l.Headers)) {
		rows = append(rows, []string{"header " + name, l.Headers[name]})
	}
	return append(rows, []string{fmt.Sprintf("body (%d bytes)", l.Bytes), shorten(l.Body+string(l.BinaryBody), 4000)})
}
