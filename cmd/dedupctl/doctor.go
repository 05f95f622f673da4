package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
)

type doctor struct {
	Queues     []rabbit.Queues `arg:"" optional:"" name:"queue" sep:"none" help:"Queues to check, with their helpers."`
	Management string          `env:"DEDUP_MANAGEMENT" placeholder:"URL" help:"RabbitMQ's management plugin, as http://user:password@host:15672, to check policies too."`
	Delay      []time.Duration `placeholder:"7s" help:"Your retry delays, whose wait queues must then exist."`
	Partitions int             `placeholder:"N" help:"Your number of partitions, which must then exist."`
}

type finding struct {
	Check   string `json:"check"`
	OK      bool   `json:"ok"`
	Skipped bool   `json:"skipped,omitempty"`
	Found   string `json:"found"`
	Fix     string `json:"fix,omitempty"`
	Command string `json:"command,omitempty"` // It carries out Fix, in a POSIX shell.
}

// report collects findings, from several goroutines.
type report struct {
	urls     []string
	mu       sync.Mutex
	findings []finding
}

func (r *report) add(f finding) {
	f.Found = redact(f.Found, r.urls)
	r.mu.Lock()
	defer r.mu.Unlock()
	r.findings = append(r.findings, f)
}

func (r *report) check(what string, ok bool, found, fix string) {
	if ok {
		fix = ""
	}
	r.add(finding{Check: what, OK: ok, Found: found, Fix: fix})
}

// skip records that something could not be looked at, which is no fault.
func (r *report) skip(what, why string) {
	r.add(finding{Check: what, OK: true, Skipped: true, Found: why})
}

// attempt records whether something worked, and returns that.
func (r *report) attempt(what string, err error, fix string) bool {
	found := "fine"
	if err != nil {
		found = err.Error()
	}
	r.check(what, err == nil, found, fix)
	return err == nil
}

func (c *doctor) validate(a *app) error {
	tooLong := func(q rabbit.Queues) bool { return len(q.Suspect()) > rabbit.MaxName }
	switch {
	case a.AMQP == "" && (a.Store == "" || len(c.Queues) > 0):
		return exit(exitUsage, "doctor needs --store, --amqp or both; queues need --amqp")
	case slices.Contains(c.Queues, "") || slices.ContainsFunc(c.Queues, tooLong):
		return exit(exitUsage, "a queue's name cannot be empty, or too long for its helpers' names to fit %d bytes", rabbit.MaxName)
	case slices.ContainsFunc(c.Delay, func(d time.Duration) bool { return d <= 0 }):
		return exit(exitUsage, "--delay must be above zero")
	case c.Partitions < 0 || c.Partitions > rabbit.MaxPartitions:
		return exit(exitUsage, "--partitions must be from 0 to %d", rabbit.MaxPartitions)
	}
	return nil
}

func (c *doctor) Run(a *app) error {
	if err := c.validate(a); err != nil {
		return err
	}
	api, err := parseManagement(c.Management)
	if err != nil {
		return err
	}
	r := &report{urls: []string{a.Store, a.AMQP, c.Management}}
	if a.Store != "" {
		server, err := a.openStore()
		if err != nil {
			return err
		}
		defer server.Close()
		ctx, cancel := context.WithTimeout(a.ctx, serverTimeout)
		defer cancel()
		server.check(ctx, r)
	}
	if a.AMQP != "" {
		dialer, err := a.dialer()
		if err != nil {
			return err
		}
		c.checkBroker(a.ctx, dialer, api, r)
	}
	if a.ctx.Err() != nil {
		return exit(exitFailed, "interrupted")
	}
	return r.print(a)
}

func (r *report) print(a *app) error {
	var rows [][]string
	var result error
	for _, f := range r.findings {
		switch {
		case f.Skipped:
			rows = append(rows, []string{"skip", f.Check, f.Found})
		case f.OK:
			rows = append(rows, []string{"ok", f.Check, f.Found})
		default:
			rows = append(rows, []string{"MEND", f.Check, f.Found}, []string{"", "", "→ " + f.Fix})
			result = exit(exitNo, "")
		}
	}
	if err := a.print(r.findings, rows...); err != nil || a.JSON {
		return errors.Join(err, result)
	}
	// Commands stand below the table, which would double their backslashes.
	for _, f := range r.findings {
		command := f.Command
		if command == "" {
			continue
		}
		if strings.ContainsFunc(command, func(r rune) bool { return !strconv.IsPrint(r) }) {
			command = "# The command has characters that a terminal would act on. Take it from --json."
		}
		if _, err := fmt.Fprintf(a.out, "\n# To mend %s:\n%s\n", escape(f.Check), command); err != nil {
			return err
		}
	}
	return result
}

func atLeast(version string, major, minor int) bool {
	var gotMajor, gotMinor int
	_, _ = fmt.Sscanf(version, "%d.%d", &gotMajor, &gotMinor)
	return gotMajor > major || gotMajor == major && gotMinor >= minor
}
