package main

import (
	"cmp"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"
)

const (
	// maxCauses and maxReasonShown bound a summary's memory, whatever the reasons are.
	maxCauses      = 10_000
	maxReasonShown = 1024
	// minFoldedID is the length from which a message's ID is not taken for an ordinary word.
	minFoldedID = 8

	otherCauses = "(other reasons)"
)

var (
	// variable matches an e-mail address, a UUID, or a word with a digit in it.
	variable = regexp.MustCompile(`[\w.+-]+@[\w-]+(?:\.[\w-]+)+|[[:xdigit:]]{8}(?:-[[:xdigit:]]{4}){3}-[[:xdigit:]]{12}|[A-Za-z]*\d[A-Za-z\d]*`)
	// foldedRun matches what is left of a signed number, a decimal, a date or an address.
	foldedRun = regexp.MustCompile(`(?:\B[-+])?#(?:[-+.,:/_]*#)*`)
)

// causeOf returns a reason with a # for each of its IDs and numbers.
func causeOf(reason, id string) string {
	if len(id) >= minFoldedID || strings.ContainsAny(id, "0123456789") {
		reason = foldWord(reason, id)
	}
	reason = variable.ReplaceAllString(reason, "#")
	return strings.Join(strings.Fields(foldedRun.ReplaceAllString(reason, "#")), " ")
}

// foldWord puts a # wherever word stands in text, other than inside a longer word.
func foldWord(text, word string) string {
	var folded strings.Builder
	for {
		before, after, found := strings.Cut(text, word)
		folded.WriteString(before)
		if !found {
			return folded.String()
		}
		last, _ := utf8.DecodeLastRuneInString(before)
		next, _ := utf8.DecodeRuneInString(after)
		if unicode.In(last, unicode.Letter, unicode.Digit) || unicode.In(next, unicode.Letter, unicode.Digit) {
			folded.WriteString(word)
		} else {
			folded.WriteString("#")
		}
		text = after
	}
}

type deadSummary struct {
	deadQueue
	filter
	Groups int `default:"50" placeholder:"N" help:"Show the N largest groups (default 50), and the rest as one."`
}

// group is the parked messages that have one cause.
type group struct {
	Reason        string    `json:"reason"`
	Count         int       `json:"count"`
	First         time.Time `json:"first,omitzero"`
	Last          time.Time `json:"last,omitzero"`
	ExampleID     string    `json:"example_id"`
	ExampleReason string    `json:"example_reason"`
}

func (g *group) add(other group) {
	if g.Count == 0 {
		g.ExampleID, g.ExampleReason = other.ExampleID, other.ExampleReason
	}
	g.Count += other.Count
	if g.First.IsZero() || !other.First.IsZero() && other.First.Before(g.First) {
		g.First = other.First
	}
	if other.Last.After(g.Last) {
		g.Last = other.Last
	}
}

func (c *deadSummary) Run(a *app) error {
	if c.Groups < 1 {
		return exit(exitUsage, "--groups must be at least 1")
	}
	if err := c.check(); err != nil {
		return err
	}
	byCause, rest := map[string]*group{}, &group{Reason: otherCauses}
	if err := a.look(c.Queue, func(m *parked) {
		if !c.matches(m) {
			return
		}
		id, reason := shorten(m.id(), maxReasonShown), shorten(m.Reason, maxReasonShown)
		cause := causeOf(reason, id)
		if byCause[cause] == nil && len(byCause) < maxCauses {
			byCause[cause] = &group{Reason: cause}
		}
		cmp.Or(byCause[cause], rest).add(group{Count: 1, First: m.ParkedAt, Last: m.ParkedAt, ExampleID: id, ExampleReason: reason})
	}); err != nil {
		return err
	}

	groups := slices.AppendSeq([]*group{}, maps.Values(byCause))
	slices.SortFunc(groups, func(a, b *group) int { return cmp.Or(cmp.Compare(b.Count, a.Count), cmp.Compare(a.Reason, b.Reason)) })
	shown := min(len(groups), c.Groups)
	for _, g := range groups[shown:] {
		rest.add(*g)
	}
	groups = groups[:shown]
	if rest.Count > 0 {
		groups = append(groups, rest)
	}
	rows := [][]string{{"COUNT", "FIRST", "LAST", "EXAMPLE", "REASON"}}
	for _, g := range groups {
		rows = append(rows, []string{fmt.Sprint(g.Count), timeCell(g.First), timeCell(g.Last), cmp.Or(g.ExampleID, "-"), cmp.Or(shorten(g.Reason, 200), "-")})
	}
	return a.print(groups, rows...)
}
