package main

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
)

// filter is the flags that choose messages. A message must match each flag that is
// given, and any one value of a flag that is repeated.
type filter struct {
	Reason     []string `sep:"none" placeholder:"TEXT" help:"Only those with this text in their reason, or in the reason that summary shows. Case is ignored."`
	Since      *moment  `placeholder:"TIME" help:"Only those parked at or after a time such as 2027-01-02T15:04:05Z, or within the last 90m."`
	Until      *moment  `placeholder:"TIME" help:"Only those parked at or before a time, or at least that long ago."`
	Type       []string `sep:"none" placeholder:"TYPE" help:"Only those with exactly this type."`
	RoutingKey []string `sep:"none" placeholder:"KEY" help:"Only those that first came with exactly this routing key."`
}

// errNoMatch keeps a mistyped filter from passing for work that is done.
var errNoMatch = exit(exitNo, "no parked message matches; dead summary shows what is there")

// moment is a time that is given in full, or as how long ago it was.
type moment struct{ at time.Time }

func (m *moment) UnmarshalText(text []byte) error {
	given := strings.TrimSpace(string(text))
	if ago, err := time.ParseDuration(strings.ToLower(given)); err == nil && ago >= 0 {
		m.at = time.Now().Add(-ago)
		return nil
	}
	at, err := parseTime(given)
	if err != nil {
		return fmt.Errorf("%q is neither a time with its zone, such as 2027-01-02T15:04:05Z, nor an age, such as 90m or 48h", given)
	}
	m.at = at
	return nil
}

// parseTime reads RFC 3339, which allows small letters, and a space for the T.
func parseTime(text string) (time.Time, error) {
	return time.Parse(time.RFC3339, strings.Replace(strings.ToUpper(text), " ", "T", 1))
}

func (f *filter) check() error {
	// An unset shell variable must not choose every message.
	for flag, values := range map[string][]string{"--reason": f.Reason, "--type": f.Type, "--routing-key": f.RoutingKey} {
		if slices.ContainsFunc(values, func(text string) bool { return strings.TrimSpace(text) == "" }) {
			return exit(exitUsage, "%s is empty", flag)
		}
	}
	if f.Since != nil && f.Until != nil && f.Since.at.After(f.Until.at) {
		return exit(exitUsage, "--since is later than --until")
	}
	return nil
}

func (f *filter) given() bool {
	return len(f.Reason)+len(f.Type)+len(f.RoutingKey) > 0 || f.Since != nil || f.Until != nil
}

func (f *filter) matches(m *parked) bool {
	switch {
	case f.Since != nil && m.ParkedAt.Before(f.Since.at.Truncate(time.Second)),
		f.Until != nil && (m.ParkedAt.IsZero() || m.ParkedAt.After(f.Until.at)),
		len(f.Type) > 0 && !slices.Contains(f.Type, m.Message.Type),
		len(f.RoutingKey) > 0 && !slices.Contains(f.RoutingKey, m.Message.RoutingKey):
		return false
	}
	return len(f.Reason) == 0 || slices.ContainsFunc(f.Reason, func(text string) bool {
		has := func(reason string) bool { return strings.Contains(strings.ToLower(reason), strings.ToLower(text)) }
		return has(m.Reason) || has(causeOf(m.Reason, m.id()))
	})
}

// selection is what list, export, replay and delete work on.
type selection struct {
	IDs []string `arg:"" optional:"" name:"id" sep:"none" help:"Only the messages with these IDs."`
	filter
	Limit *int `placeholder:"N" help:"Only the oldest N of them. For list the default is 1000."`

	ids map[string]bool
}

// check must be called before matches.
func (s *selection) check() error {
	if s.limitOr(0) < 0 {
		return exit(exitUsage, "--limit is negative")
	}
	s.ids = map[string]bool{}
	for _, id := range s.IDs {
		s.ids[id] = true
	}
	return s.filter.check()
}

func (s *selection) limitOr(otherwise int) int {
	if s.Limit == nil {
		return otherwise
	}
	return *s.Limit
}

func (s *selection) matches(m *parked) bool {
	return (len(s.IDs) == 0 || s.ids[m.id()]) && s.filter.matches(m)
}

// survey returns the places of the selected messages, oldest first. It tells found
// of each message that matches, also past the limit.
func (s *selection) survey(r *reader, found func(*parked)) ([]place, error) {
	places := newOldest(s.limitOr(math.MaxInt), func(p place) place { return p })
	err := r.visitEach(func(m *parked) error {
		if s.matches(m) {
			places.add(m.place())
			found(m)
		}
		return nil
	})
	return places.sorted(), err
}

// place is where a message stands in the order of parking. It stays the same from
// lap to lap, however the queue itself has been turned.
type place struct {
	parkedAt int64
	stamp    rabbit.Stamp
}

func (m *parked) place() place { return place{m.ParkedAt.Unix(), m.Stamp} }

// inOrder returns messages in the order of parking.
func inOrder(messages []*parked) []*parked {
	return slices.SortedStableFunc(slices.Values(messages), func(a, b *parked) int { return a.place().compare(b.place()) })
}

func (p place) compare(other place) int {
	return cmp.Or(cmp.Compare(p.parkedAt, other.parkedAt), cmp.Compare(p.stamp.Nanos, other.stamp.Nanos), cmp.Compare(p.stamp.Nonce, other.stamp.Nonce))
}

// oldest keeps the items with the earliest places, and never holds over twice its limit.
type oldest[T any] struct {
	limit   int
	placeOf func(T) place
	items   []T
}

func newOldest[T any](limit int, placeOf func(T) place) *oldest[T] {
	return &oldest[T]{limit: limit, placeOf: placeOf, items: []T{}}
}

func (o *oldest[T]) add(item T) {
	o.items = append(o.items, item)
	if len(o.items)/2 >= o.limit {
		o.items = o.sorted()
	}
}

func (o *oldest[T]) sorted() []T {
	slices.SortStableFunc(o.items, func(a, b T) int { return o.placeOf(a).compare(o.placeOf(b)) })
	return o.items[:min(len(o.items), o.limit)]
}
