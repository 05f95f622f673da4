package main

import (
	"bufio"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"

	"golang.org/x/time/rate"

	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
)

const (
	// minRate keeps one message's wait within the broker's consumer timeout.
	minRate = 0.001
	// pacedStepSeconds is about the longest that a paced replay holds a message.
	pacedStepSeconds = 60
	// burstsPerSecond is how finely a fast rate is divided.
	burstsPerSecond = 20
)

// removal is what replay and delete share.
type removal struct {
	deadQueue
	selection
	All    bool `help:"Choose every parked message."`
	DryRun bool `help:"Only count the messages."`

	count   int             // the messages removed, or those that a dry run would remove
	found   map[string]bool // of the IDs that were given
	matched bool            // whether any message did
}

// remover is what replay and delete each do their own way.
type remover struct {
	ordered bool
	maxStep int
	// confirm, unless it is nil, is asked before anything is removed.
	confirm func(count int) error
	// remove marks each message as removed, or returns an error.
	remove func(*reader, []*parked) error
}

func (c *removal) check() error {
	chosen := c.All || len(c.IDs) > 0 || c.given() || c.Limit != nil
	if !chosen || c.All && len(c.IDs) > 0 {
		return exit(exitUsage, "give either message IDs or --all, or a filter such as --reason")
	}
	return c.selection.check()
}

func (c *removal) run(a *app, how remover) error {
	r, err := a.openDead(c.Queue)
	if err != nil {
		return err
	}
	defer r.close()
	c.found = map[string]bool{}
	remove := func(messages []*parked) error {
		err := how.remove(r, messages)
		for _, m := range messages {
			if m.removed {
				c.count++
			}
		}
		return err
	}

	places, err := c.survey(r, c.noteFound)
	switch {
	// A count, a question and the oldest N all need the whole queue to have been seen.
	case errors.Is(err, errDeadQueueFull) && !c.DryRun && how.confirm == nil && c.Limit == nil:
		fmt.Fprintf(a.log, "dedupctl: %s is too full to be looked through first, so its messages are taken as they come\n", escape(r.Dead()))
		return c.removeAsTheyCome(r, how.maxStep, remove)
	case err != nil:
		return err
	case c.DryRun:
		c.count = len(places)
		return nil
	case how.confirm != nil && len(places) > 0:
		// Nobody should have to wait for an answer that may never come.
		r.unlock()
		if err := how.confirm(len(places)); err != nil {
			return err
		}
	}
	err = newPlan(places, how.ordered).carryOut(r, c.matches, how.maxStep, remove)
	if err == nil && c.count < len(places) {
		fmt.Fprintf(a.log, "dedupctl: somebody else has taken %d of the %d that were chosen\n", len(places)-c.count, len(places))
	}
	return err
}

func (c *removal) noteFound(m *parked) {
	c.matched = true
	if len(c.IDs) > 0 {
		c.found[m.id()] = true
	}
}

// removeAsTheyCome needs no copy in the dead queue for as long as every message matches.
func (c *removal) removeAsTheyCome(r *reader, maxStep int, remove func([]*parked) error) error {
	if err := r.lock(); err != nil {
		return err
	}
	return (&lap{reader: r, maxStep: maxStep, inStep: func(messages []*parked) error {
		var chosen []*parked
		for _, m := range messages {
			if c.matches(m) {
				c.noteFound(m)
				chosen = append(chosen, m)
			}
		}
		return remove(chosen)
	}}).run()
}

// outcome is the part of the result that replay and delete share.
type outcome struct {
	DryRun   bool     `json:"dry_run"`
	NotFound []string `json:"not_found"`
}

func (c *removal) outcome() outcome {
	missing := slices.DeleteFunc(append([]string{}, c.IDs...), func(id string) bool { return c.found[id] })
	return outcome{c.DryRun, missing}
}

// report prints the result, or adds to a failure how far the command had come.
func (c *removal) report(a *app, failure error, result any, did, wouldDo string) error {
	if failure != nil && c.count > 0 {
		return fmt.Errorf("%s %d, then %w", did, c.count, failure)
	} else if failure != nil {
		return failure
	}
	rows := [][]string{{did, fmt.Sprint(c.count)}}
	if c.DryRun {
		rows[0][0] = wouldDo
	}
	missing := c.outcome().NotFound
	for _, id := range missing {
		rows = append(rows, []string{"not found", id})
	}
	switch err := a.print(result, rows...); {
	case err != nil:
		return err
	case len(missing) > 0:
		return exit(exitNo, "")
	case c.given() && !c.matched:
		return errNoMatch
	}
	return nil
}

type deadReplay struct {
	removal
	Rate *float64 `placeholder:"PER_SECOND" help:"Send at most this many messages a second."`
}

func (c *deadReplay) Run(a *app) error {
	if err := c.check(); err != nil {
		return err
	}
	pace, maxStep := rate.NewLimiter(rate.Inf, stepMessages), stepMessages
	if c.Rate != nil {
		perSecond := *c.Rate
		if math.IsNaN(perSecond) || math.IsInf(perSecond, 0) || perSecond < minRate {
			return exit(exitUsage, "--rate must be a number of messages a second, from %v up", minRate)
		}
		upToAStep := func(n float64) int { return int(min(max(n, 1), stepMessages)) }
		pace = rate.NewLimiter(rate.Limit(perSecond), upToAStep(perSecond/burstsPerSecond))
		maxStep = upToAStep(perSecond * pacedStepSeconds)
	}
	err := c.run(a, remover{ordered: true, maxStep: maxStep, remove: func(r *reader, messages []*parked) error {
		for burst := range slices.Chunk(messages, pace.Burst()) {
			if pace.WaitN(a.ctx, len(burst)) != nil {
				return errInterrupted
			}
			if err := replay(r, burst); err != nil {
				return err
			}
		}
		return nil
	}})
	return c.report(a, err, struct {
		Replayed int `json:"replayed"`
		outcome
	}{c.count, c.outcome()}, "replayed", "would replay")
}

// replay sends messages through the default exchange, so that they reach no other queue.
func replay(r *reader, messages []*parked) error {
	// Messages go back to the queue when their connection is lost, and would be doubled.
	if r.conn.IsClosed() {
		return errConnectionLost
	}
	copies := make([]*rabbit.Outgoing, len(messages))
	for i, m := range messages {
		copies[i] = rabbit.FreshCopy(&m.delivery, string(r.Queues))
		if err := copies[i].Fit(r.conn.FrameSize()); err != nil {
			return fmt.Errorf("export, mend and import the message %q: %w", shorten(m.id(), rabbit.MaxName), err)
		}
	}
	_, err := r.sender.Send(copies...)
	for i, m := range messages {
		m.removed = copies[i].Sent
	}
	return err
}

type deadDelete struct {
	removal
	Yes bool `help:"Delete without asking."`
}

func (c *deadDelete) Run(a *app) error {
	if err := c.check(); err != nil {
		return err
	}
	how := remover{remove: discard}
	if !c.Yes && !c.DryRun {
		if !isTerminal(a.in) || !isTerminal(a.log) {
			return exit(exitUsage, "a deleted message cannot be brought back; add --yes, or count them first with --dry-run")
		}
		how.confirm = func(count int) error {
			return a.ask(fmt.Sprintf("Delete %d from %s for good?", count, escape(c.Queue.Dead())))
		}
	}
	err := c.run(a, how)
	return c.report(a, err, struct {
		Deleted int `json:"deleted"`
		outcome
	}{c.count, c.outcome()}, "deleted", "would delete")
}

func discard(_ *reader, messages []*parked) error {
	for _, m := range messages {
		m.removed = true
	}
	return nil
}

// ask returns nil if the person at the terminal says yes.
func (a *app) ask(question string) error {
	fmt.Fprint(a.log, question, " [y/N] ")
	answers := make(chan string, 1)
	go func() {
		line, _ := bufio.NewReader(a.in).ReadString('\n')
		answers <- strings.ToLower(strings.TrimSpace(line))
	}()
	select {
	case answer := <-answers:
		if answer == "y" || answer == "yes" {
			return nil
		}
		return exit(exitNo, "nothing was changed")
	case <-a.ctx.Done():
		return errInterrupted
	}
}
