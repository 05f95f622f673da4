package main

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"
	"unicode/utf8"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
)

// maxShown bounds how many messages with one ID are shown.
const maxShown = 10

type deadQueue struct {
	Queue rabbit.Queues `arg:"" help:"The queue that is consumed; its parked messages are in QUEUE.dead."`
}

// letter is a parked message.
type letter struct {
	ID       string    `json:"id"`
	Attempts int       `json:"attempts"`
	ParkedAt time.Time `json:"parked_at,omitzero"`
	Reason   string    `json:"reason"`
	Bytes    int       `json:"bytes"`

	Properties map[string]string `json:"properties,omitempty"`
	Headers    map[string]string `json:"headers,omitempty"`
	Body       string            `json:"body,omitempty"`
	BinaryBody []byte            `json:"body_base64,omitempty"`
}

// read returns a summary of d, and d as it was first delivered.
func (q deadQueue) read(d amqp.Delivery) (letter, amqp.Delivery) {
	h := q.Queue.Restore(&d)
	if reason := cmp.Or(rabbit.Text(d.Headers["x-last-death-reason"]), rabbit.Text(d.Headers["x-first-death-reason"])); h.ParkedAt.IsZero() && reason != "" {
		h.Reason = "dead-lettered by the broker: " + reason
	}
	return letter{ID: rabbit.IDOf(&d), Attempts: h.Attempts, ParkedAt: h.ParkedAt, Reason: h.Reason, Bytes: len(d.Body)}, d
}

func (l letter) parkedAt() string {
	if l.ParkedAt.IsZero() {
		return "-"
	}
	return l.ParkedAt.Format(time.RFC3339)
}

type deadList struct {
	deadQueue
	Limit int `default:"1000" help:"The most messages to print."`
}

func (c *deadList) Run(a *app) error {
	letters, total := []letter{}, 0
	if err := a.walk(c.Queue, false, func(d *amqp.Delivery) bool {
		total++
		if len(letters) < c.Limit {
			l, _ := c.read(*d)
			letters = append(letters, l)
		}
		return false
	}); err != nil {
		return err
	}
	rows := [][]string{{"ID", "ATTEMPTS", "PARKED", "BYTES", "REASON"}}
	for _, l := range letters {
		rows = append(rows, []string{shorten(l.ID, rabbit.MaxName), fmt.Sprint(l.Attempts), l.parkedAt(), fmt.Sprint(l.Bytes), shorten(l.Reason, 100)})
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
	if err := a.walk(c.Queue, false, func(d *amqp.Delivery) bool {
		if rabbit.IDOf(d) == c.ID && len(letters) < maxShown {
			l := c.readFully(*d)
			letters = append(letters, l)
			if len(rows) > 0 {
				rows = append(rows, nil)
			}
			rows = append(rows, l.rows()...)
		}
		return false
	}); err != nil {
		return err
	}
	if len(letters) == 0 {
		return exit(exitNo, "no message in %s has that ID", c.Queue.Dead())
	}
	return a.print(letters, rows...)
}

func (q deadQueue) readFully(parked amqp.Delivery) letter {
	l, d := q.read(parked)
	l.Properties = map[string]string{
		"exchange": d.Exchange, "routing_key": d.RoutingKey, "content_type": d.ContentType, "content_encoding": d.ContentEncoding,
		"correlation_id": d.CorrelationId, "reply_to": d.ReplyTo, "expiration": d.Expiration, "type": d.Type, "user_id": d.UserId, "app_id": d.AppId,
	}
	if !d.Timestamp.IsZero() {
		l.Properties["timestamp"] = rabbit.Text(d.Timestamp)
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
	rows := [][]string{{"id", l.ID}, {"reason", l.Reason}, {"attempts", fmt.Sprint(l.Attempts)}, {"parked", l.parkedAt()}}
	for _, name := range slices.Sorted(maps.Keys(l.Properties)) {
		rows = append(rows, []string{name, l.Properties[name]})
	}
	for _, name := range slices.Sorted(maps.Keys(l.Headers)) {
		rows = append(rows, []string{"header " + name, l.Headers[name]})
	}
	return append(rows, []string{fmt.Sprintf("body (%d bytes)", l.Bytes), shorten(l.Body+string(l.BinaryBody), 4000)})
}

type deadReplay struct {
	deadQueue
	IDs    []string `arg:"" optional:"" name:"id" help:"The IDs of the messages to replay."`
	All    bool     `help:"Replay every parked message."`
	DryRun bool     `help:"Only count what would be replayed."`
}

func (c *deadReplay) Run(a *app) error {
	if c.All == (len(c.IDs) > 0) {
		return exit(exitUsage, "give either message IDs or --all")
	}
	found, count := map[string]bool{}, 0
	for _, id := range c.IDs {
		found[id] = false
	}
	if err := a.walk(c.Queue, true, func(d *amqp.Delivery) bool {
		id := rabbit.IDOf(d)
		_, wanted := found[id]
		if wanted {
			found[id] = true
		}
		if wanted || c.All {
			count++
		}
		return (wanted || c.All) && !c.DryRun
	}); err != nil {
		return err
	}

	missing := append([]string{}, slices.DeleteFunc(c.IDs, func(id string) bool { return found[id] })...)
	rows := [][]string{{map[bool]string{false: "replayed", true: "would replay"}[c.DryRun], fmt.Sprint(count)}}
	for _, id := range missing {
		rows = append(rows, []string{"not found", id})
	}
	if err := a.print(struct {
		Replayed int      `json:"replayed"`
		DryRun   bool     `json:"dry_run"`
		NotFound []string `json:"not_found"`
	}{count, c.DryRun, missing}, rows...); err != nil || len(missing) == 0 {
		return err
	}
	return exit(exitNo, "")
}
