package testenv

import (
	"context"
	"log/slog"
	"strings"
	"sync"

	"github.com/watermilldedup/watermill-dedup/dedup"
)

// Events counts what an observer is told.
type Events struct{ ledger Ledger }

// Observe is a [dedup.Observer].
func (e *Events) Observe(_ context.Context, event dedup.Event) { e.ledger.Add(string(event.Outcome)) }

// Count returns how many events had any of outcomes.
func (e *Events) Count(outcomes ...dedup.Outcome) (n int) {
	for _, outcome := range outcomes {
		n += e.ledger.Count(string(outcome))
	}
	return n
}

// Await waits until n events have had any of outcomes.
func (e *Events) Await(t TB, n int, outcomes ...dedup.Outcome) {
	t.Helper()
	AwaitCount(t, string(outcomes[0])+" events", n, func() int { return e.Count(outcomes...) })
}

// Guard is a Guard with a record of its events and its log.
type Guard struct {
	*dedup.Guard
	Events *Events
	Log    *Log
}

// NewGuard returns a Guard that is closed when t ends. The namespace defaults
// to one of the test's own.
func NewGuard(t interface {
	TB
	Name() string
}, store dedup.Store, config dedup.Config,
) *Guard {
	t.Helper()
	g := &Guard{Events: &Events{}, Log: &Log{}}
	if config.Namespace == "" {
		config.Namespace = Name(t)
	}
	if config.Observer == nil {
		config.Observer = g.Events.Observe
	} else {
		config.Observer = dedup.Observers(config.Observer, g.Events.Observe)
	}
	config.Logger = g.Log.Logger()
	var err error
	g.Guard, err = dedup.New(store, config)
	must(t, err)
	t.Cleanup(func() { must(t, g.Close()) })
	return g
}

// Log keeps what is logged to it.
type Log struct {
	mu   sync.Mutex
	text strings.Builder
}

// Logger returns a logger that writes to l.
func (l *Log) Logger() *slog.Logger { return slog.New(slog.NewTextHandler(l, nil)) }

// Write implements io.Writer.
func (l *Log) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(p)
}

// String returns what has been logged.
func (l *Log) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.String()
}
