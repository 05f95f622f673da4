package sqltest

import (
	"context"
	"database/sql"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/dedup/outbox"
	"github.com/watermilldedup/watermill-dedup/internal/sqldb"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/internal/testenv/testdb"
)

// looseReads is the settings under which a relay could read too much, lock too
// much, or never commit.
var looseReads = map[string]testdb.Variant{
	"MariaDB without autocommit": {Server: testdb.MariaDB, Params: "autocommit=0", Conns: 8},
	"MySQL without autocommit":   {Server: testdb.MySQL, Params: "autocommit=0&transaction_isolation='SERIALIZABLE'", Conns: 8},
	"MySQL read uncommitted":     {Server: testdb.MySQL, Params: "transaction_isolation='READ-UNCOMMITTED'", Conns: 8},
}

// postgresOnly is for tests of the relay's logic, which no database changes.
var postgresOnly = map[string]testdb.Variant{"PostgreSQL": testdb.Plain["PostgreSQL"]}

type testOutbox struct {
	*outbox.Outbox
	t   *testing.T
	db  *sql.DB
	log *testenv.Log
}

func newOutbox(t *testing.T, d testdb.Database, db *sql.DB, config outbox.Config) testOutbox {
	log := &testenv.Log{}
	config.Dialect, config.Logger = d.Dialect, log.Logger()
	box, err := outbox.New(t.Context(), db, config)
	require.NoError(t, err)
	t.Cleanup(func() {
		assert.NoError(t, box.Close())
		if t.Failed() {
			t.Logf("the outbox's log:\n%.4000s", log)
		}
	})
	return testOutbox{box, t, db, log}
}

// transact commits what fn adds. It tries again if SQLite was busy.
func (o testOutbox) transact(fn func(*sql.Tx) error) {
	assert.NoError(o.t, sqldb.Retry(o.t.Context(), func() error {
		// SQLite keeps a transaction open when its commit finds the file busy.
		conn, err := o.db.Conn(o.t.Context())
		if err != nil {
			return err
		}
		defer conn.Close()
		tx, err := conn.BeginTx(o.t.Context(), nil)
		if err != nil {
			return err
		}
		defer tx.Rollback() //nolint:errcheck // Nothing is left to undo after a commit.
		if err := fn(tx); err != nil {
			return err
		}
		return tx.Commit()
	}))
}

func (o testOutbox) commit(topic string, events ...*message.Message) {
	o.transact(func(tx *sql.Tx) error { return o.Add(o.t.Context(), tx, topic, events...) })
}

// begin adds events in a transaction that it leaves open.
func (o testOutbox) begin(topic string, events ...*message.Message) *sql.Tx {
	tx, err := o.db.BeginTx(o.t.Context(), nil)
	require.NoError(o.t, err)
	require.NoError(o.t, o.Add(o.t.Context(), tx, topic, events...))
	return tx
}

func (o testOutbox) awaitBacklog(want int64) {
	o.t.Helper()
	testenv.Await(o.t, time.Minute, "the backlog", func() error {
		events, _, err := o.Backlog(o.t.Context())
		if err == nil && events != want {
			err = fmt.Errorf("it has %d events, not %d", events, want)
		}
		return err
	})
}

type relayer interface {
	Relay(context.Context, message.Publisher) error
}

// startRelay relays until t ends, or until stop.
func startRelay(t *testing.T, box relayer, to message.Publisher) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	result := make(chan error, 1)
	go func() { result <- box.Relay(ctx, to) }()
	stop = sync.OnceFunc(func() {
		cancel()
		assert.NoError(t, <-result)
	})
	t.Cleanup(stop)
	return stop
}

// eventSink is a publisher that keeps what it is given, unless before fails.
type eventSink struct {
	before func(topic string, events []*message.Message) error

	mu     sync.Mutex
	topics map[string][]*message.Message
}

func (s *eventSink) Publish(topic string, events ...*message.Message) error {
	if s.before != nil {
		if err := s.before(topic, events); err != nil {
			return err
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.topics == nil {
		s.topics = map[string][]*message.Message{}
	}
	s.topics[topic] = append(s.topics[topic], events...)
	return nil
}

func (*eventSink) Close() error { panic("a relay must not close its publisher") }

func (s *eventSink) events(topic string) []*message.Message {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.topics[topic])
}

func (s *eventSink) ids(topic string) []string { return eventIDs(s.events(topic)) }

// await returns the IDs that topic has got, once there are n.
func (s *eventSink) await(t *testing.T, topic string, n int) []string {
	t.Helper()
	testenv.AwaitCount(t, "events on "+topic, n, func() int { return len(s.events(topic)) })
	return s.ids(topic)
}

func eventIDs(events []*message.Message) (ids []string) {
	for _, event := range events {
		ids = append(ids, event.UUID)
	}
	return ids
}

// numberedEvents returns n events, whose IDs are prefix and a number.
func numberedEvents(prefix string, n int) (events []*message.Message) {
	for i := range n {
		events = append(events, message.NewMessage(fmt.Sprint(prefix, i), []byte("event")))
	}
	return events
}
