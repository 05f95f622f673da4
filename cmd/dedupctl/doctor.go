package main

import (
	"context"
	"errors"
	"fmt"
	"sync"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
)

type doctor struct {
	Queues []string `arg:"" optional:"" name:"queue" help:"Queues to check."`
}

type finding struct {
	Check string `json:"check"`
	OK    bool   `json:"ok"`
	Found string `json:"found"`
	Fix   string `json:"fix,omitempty"`
}

// report collects findings, from several goroutines.
type report struct {
	urls     []string
	mu       sync.Mutex
	findings []finding
}

func (r *report) check(what string, ok bool, found, fix string) {
	if ok {
		fix = ""
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.findings = append(r.findings, finding{what, ok, redact(found, r.urls), fix})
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

func (c *doctor) Run(a *app) error {
	if a.AMQP == "" && (a.Store == "" || len(c.Queues) > 0) {
		return exit(exitUsage, "doctor needs --store, --amqp or both; queues need --amqp")
	}
	r := &report{urls: []string{a.Store, a.AMQP}}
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
		ctx, cancel := context.WithTimeout(a.ctx, serverTimeout)
		defer cancel()
		c.checkBroker(ctx, dialer, r)
	}

	var rows [][]string
	var result error
	for _, f := range r.findings {
		if f.OK {
			rows = append(rows, []string{"ok", f.Check, f.Found})
		} else {
			rows, result = append(rows, []string{"MEND", f.Check, f.Found}, []string{"", "", "→ " + f.Fix}), exit(exitNo, "")
		}
	}
	return errors.Join(a.print(r.findings, rows...), result)
}

func (c *doctor) checkBroker(ctx context.Context, dialer *rabbit.Dialer, r *report) {
	conn, err := dialer.Dial(ctx)
	if !r.attempt("RabbitMQ connection", err, "Check --amqp: the address, the virtual host, the user and the password.") {
		return
	}
	defer conn.Shut()
	version := rabbit.Text(conn.Properties["version"])
	r.check("RabbitMQ version", atLeast(version, 3, 10), version, "Upgrade to RabbitMQ 3.10 or later.")

	look := func(name string) (q amqp.Queue, ok bool) {
		err := conn.WithChannel(ctx, func(ch *amqp.Channel) (err error) {
			q, err = ch.QueueDeclarePassive(name, true, false, false, false, nil)
			return err
		})
		return q, err == nil || r.attempt("queue "+name, err, "Check its name. A consumer declares it when it starts.")
	}
	for _, name := range c.Queues {
		if q, ok := look(name); ok {
			r.check("queue "+name, q.Consumers > 0, fmt.Sprintf("%d consumers, %d messages ready", q.Consumers, q.Messages), "Start a consumer.")
		}
		if q, ok := look(rabbit.Queues(name).Dead()); ok {
			r.check("queue "+q.Name, q.Messages == 0, fmt.Sprintf("%d parked", q.Messages), "See why with dedupctl dead list, mend the cause, and replay them.")
		}
	}
}

func atLeast(version string, major, minor int) bool {
	var gotMajor, gotMinor int
	_, _ = fmt.Sscanf(version, "%d.%d", &gotMajor, &gotMinor)
	return gotMajor > major || gotMajor == major && gotMinor >= minor
}
