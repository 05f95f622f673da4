// Command dedupctl answers an operator's questions: was this message handled,
// why is that one stuck, and how do I run it again?
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/alecthomas/kong"
)

const description = `Inspect and repair the records and dead letters of watermill-dedup.

Exit codes: 0 success; 1 nothing was found, or doctor has findings; 2 wrong usage;
3 a server failed or the work was interrupted; 4 refused, as the key has a live claim
or another command is reading the dead queue.`

// Exit codes.
const (
	exitNo      = 1
	exitUsage   = 2
	exitFailed  = 3
	exitRefused = 4
)

// exitError is an error with an exit code other than exitFailed.
type exitError struct {
	code    int
	message string // empty if the output has said it all
}

func (e exitError) Error() string { return e.message }

func exit(code int, format string, args ...any) error {
	return exitError{code, fmt.Sprintf(format, args...)}
}

type cli struct {
	Store       string `env:"DEDUP_STORE" placeholder:"URL" help:"The store: redis://, rediss://, redis+sentinel://, redis+cluster://, postgres://, mysql:// or sqlite:PATH."`
	AMQP        string `env:"DEDUP_AMQP" name:"amqp" placeholder:"URL" help:"The broker: amqp:// or amqps://."`
	Prefix      string `env:"DEDUP_PREFIX" default:"dedup" help:"The Redis store's key prefix."`
	Schema      string `env:"DEDUP_SCHEMA" placeholder:"NAME" help:"The PostgreSQL schema or MySQL database of the SQL tables."`
	TablePrefix string `env:"DEDUP_TABLE_PREFIX" default:"dedup_" help:"The start of the SQL tables' names."`
	JSON        bool   `help:"Print JSON in place of tables."`

	Key struct {
		Show   keyShow   `cmd:"" help:"Show a key's state, time left and result size."`
		Forget keyForget `cmd:"" help:"Forget a key, so that its work can run again."`
	} `cmd:"" help:"Look at or forget one key."`
	Stats stats `cmd:"" help:"Count keys and memory for each scope."`
	Dead  struct {
		Summary deadSummary `cmd:"" help:"Count a queue's parked messages by reason."`
		List    deadList    `cmd:"" help:"List a queue's parked messages, oldest first."`
		Show    deadShow    `cmd:"" help:"Show a parked message in full."`
		Replay  deadReplay  `cmd:"" help:"Send parked messages back to their queue, oldest first."`
		Delete  deadDelete  `cmd:"" help:"Delete parked messages for good."`
		Export  deadExport  `cmd:"" help:"Print parked messages as JSON lines. They stay parked."`
		Import  deadImport  `cmd:"" help:"Park the messages of an export file."`
	} `cmd:"" help:"Look at, replay, delete or mend parked messages."`
	Queues queues        `cmd:"" help:"Show what is ready, waiting, due, suspect and parked for each queue."`
	Outbox outboxCommand `cmd:"" help:"Show the outbox's backlog, or discard an event."`
	Doctor doctor        `cmd:"" help:"Check the store, the broker and queues, and say how to mend them."`
}

// app is what every command runs with.
type app struct {
	*cli
	ctx      context.Context
	in       io.Reader
	out, log io.Writer
}

func main() {
	signals := []os.Signal{os.Interrupt, syscall.SIGTERM}
	if !signal.Ignored(syscall.SIGHUP) { // Under nohup it must go on.
		signals = append(signals, syscall.SIGHUP)
	}
	ctx, stop := signal.NotifyContext(context.Background(), signals...)
	// A later signal ends it at once. One that comes right away is an echo, as from timeout.
	context.AfterFunc(ctx, func() { time.AfterFunc(time.Second, stop) })
	// A closed pipe becomes an error, so that a command can put back what it has in hand.
	signal.Ignore(syscall.SIGPIPE)
	os.Exit((&app{cli: &cli{}, ctx: ctx, in: os.Stdin, out: os.Stdout, log: os.Stderr}).run(os.Args[1:]))
}

func (a *app) run(args []string) int {
	if len(args) == 0 {
		args = []string{"--help"}
	}
	command, err := kong.Must(a.cli, kong.Name("dedupctl"), kong.Description(description), kong.Writers(a.out, a.log)).Parse(args)
	if err != nil {
		err = exit(exitUsage, "%v; see dedupctl --help", err)
	} else {
		err = command.Run(a)
	}
	if err == nil {
		return 0
	}
	failure := exitError{exitFailed, err.Error()}
	errors.As(err, &failure)
	if failure.message != "" {
		fmt.Fprintln(a.log, "dedupctl:", escape(redact(failure.message, append(args, a.Store, a.AMQP))))
	}
	return failure.code
}
