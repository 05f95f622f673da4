package sqltest

import (
	"database/sql"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/dedup/outbox"
	"github.com/watermilldedup/watermill-dedup/dedup/sqlstore"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/internal/testenv/testdb"
)

// Each writer's transactions follow each other, and overlap the other writers'.
func TestOutboxKeepsOrderWithSeveralRelays(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, db *sql.DB) {
		const writers, each = 3, 60
		config, topics := outbox.Config{PollInterval: 10 * time.Millisecond, Lease: time.Minute}, []string{"a", "b"}
		var publishing sync.Map
		sink := &eventSink{before: func(topic string, _ []*message.Message) error {
			_, taken := publishing.LoadOrStore(topic, true)
			assert.False(t, taken, "two relays have topic %s", topic)
			time.Sleep(5 * time.Millisecond)
			publishing.Delete(topic)
			return nil
		}}
		for range 3 {
			startRelay(t, newOutbox(t, d, d.Open(t, 4), config), sink)
		}
		box := newOutbox(t, d, db, config)
		var wg sync.WaitGroup
		for writer := range writers {
			wg.Go(func() {
				for events := range slices.Chunk(numberedEvents(fmt.Sprint(writer, ":"), each), 4) {
					box.transact(func(tx *sql.Tx) error {
						return errors.Join(box.Add(t.Context(), tx, "a", events[0]), box.Add(t.Context(), tx, "b", events...), box.Add(t.Context(), tx, "a", events[1:]...))
					})
				}
			})
		}
		wg.Wait()
		box.awaitBacklog(0)
		for _, topic := range topics {
			for writer := range writers {
				prefix := fmt.Sprint(writer, ":")
				got := slices.DeleteFunc(sink.ids(topic), func(id string) bool { return !strings.HasPrefix(id, prefix) })
				assert.Equal(t, eventIDs(numberedEvents(prefix, each)), got)
			}
		}
	}, testdb.Plain, testdb.Pooled, looseReads, map[string]testdb.Variant{"PostgreSQL serializable": testdb.Unusual["PostgreSQL serializable"]})
}

// The open transaction has the topic's first and last rows, and commits in the
// middle of a relay's turn.
func TestOutboxOpenTransactionHoldsUpNobody(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, db *sql.DB) {
		box, backlog := newOutbox(t, d, db, outbox.Config{}), numberedEvents("", 1500)
		open := box.begin("topic", message.NewMessage("open first", nil))
		box.commit("topic", backlog...)
		require.NoError(t, box.Add(t.Context(), open, "topic", message.NewMessage("open last", nil)))
		sink := &eventSink{before: func(_ string, events []*message.Message) error {
			if slices.Contains(eventIDs(events), "1499") {
				assert.NoError(t, open.Commit())
				box.commit("topic", message.NewMessage("after", nil))
			}
			return nil
		}}
		startRelay(t, box, sink)
		assert.Equal(t, append(eventIDs(backlog), "open first", "open last", "after"), sink.await(t, "topic", 1503))

		// A statement on most of a small table tempts the planner to scan it all.
		box.awaitBacklog(0)
		open = box.begin("topic", message.NewMessage("never", nil))
		box.commit("topic", numberedEvents("small", 20)...)
		box.awaitBacklog(0)
		require.NoError(t, open.Rollback())
		assert.Len(t, sink.ids("topic"), 1523)
		assert.Empty(t, box.log.String())
	}, testdb.Servers, testdb.Pooled, looseReads)
}

func TestOutboxFailingEventHoldsUpOnlyThoseBehindIt(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, db *sql.DB) {
		box, events := newOutbox(t, d, db, outbox.Config{}), numberedEvents("e", 100)
		var mended atomic.Bool
		var tries []time.Time
		sink := &eventSink{before: func(_ string, batch []*message.Message) error {
			if mended.Load() || !slices.Contains(eventIDs(batch), "e37") {
				return nil
			}
			if len(batch) == 1 {
				tries = append(tries, time.Now())
			}
			batch[0].Metadata["spoiled"] = "by a failed try"
			if len(tries)%2 == 1 {
				panic("the publisher is broken")
			}
			return errors.New("no queue took it")
		}}
		box.commit("failing", events...)
		stop := startRelay(t, box, sink)
		testenv.AwaitCount(t, "reports", 1, func() int { return strings.Count(box.log.String(), "topic=failing event=e37 failures=4") })
		box.commit("healthy", numberedEvents("h", 3)...)
		sink.await(t, "healthy", 3)
		box.awaitBacklog(63)
		assert.Equal(t, eventIDs(events[:37]), sink.ids("failing"))

		mended.Store(true)
		box.awaitBacklog(0)
		stop()
		assert.Equal(t, eventIDs(events), sink.ids("failing"))
		for _, event := range sink.events("failing") {
			assert.Empty(t, event.Metadata)
		}
		assert.Greater(t, tries[3].Sub(tries[0]), 690*time.Millisecond, "the pauses double from 100 ms")
		assert.Contains(t, box.log.String(), "no queue took it")
		assert.Contains(t, box.log.String(), "the publisher is broken")
	}, testdb.Plain)
}

// A broker takes every event of a batch but the one that it cannot route.
func TestOutboxRefusedBatchRepeatsEachEventOnce(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, db *sql.DB) {
		box := newOutbox(t, d, db, outbox.Config{})
		var arrivals testenv.Ledger
		box.commit("topic", numberedEvents("e", 6)...)
		startRelay(t, box, &eventSink{before: func(_ string, batch []*message.Message) (err error) {
			for _, id := range eventIDs(batch) {
				arrivals.Add(id)
				if id == "e3" {
					err = errors.New("no queue took it")
				}
			}
			return err
		}})
		testenv.AwaitCount(t, "reports", 1, func() int { return strings.Count(box.log.String(), "event=e3 failures=2") })
		assert.Equal(t, []int{2, 1}, []int{arrivals.Count("e2"), arrivals.Count("e4")})
	}, postgresOnly)
}

func TestOutboxKeepsACorruptRow(t *testing.T) {
	t.Parallel()
	d, db := testdb.Plain["PostgreSQL"].Create(t)
	box, sink := newOutbox(t, d, db, outbox.Config{}), &eventSink{}
	box.commit("topic", numberedEvents("e", 5)...)
	testdb.Exec(t, db, `UPDATE dedup_outbox SET data = '\x0009' WHERE id = 'e3'`)
	startRelay(t, box, sink)
	testenv.AwaitCount(t, "reports", 1, func() int { return strings.Count(box.log.String(), "failures=2") })
	assert.Contains(t, box.log.String(), `e3\": its row is corrupt`)
	assert.Equal(t, []string{"e0", "e1", "e2"}, sink.ids("topic"))
	box.awaitBacklog(2)
}

// There are more topics than fit a page, and more failing ones than a relay has room for.
func TestOutboxWithManyTopics(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, db *sql.DB) {
		const topics = 300
		box := newOutbox(t, d, db, outbox.Config{Lease: time.Minute})
		var tries testenv.Ledger
		var mended atomic.Bool
		hang := make(chan struct{})
		sink := &eventSink{before: func(topic string, _ []*message.Message) error {
			if mended.Load() || topic >= "100" {
				return nil
			}
			if tries.Add(topic) == 1 {
				return errors.New("refused")
			}
			<-hang
			return nil
		}}
		box.transact(func(tx *sql.Tx) (err error) {
			for i := 0; i < topics && err == nil; i++ {
				err = box.Add(t.Context(), tx, fmt.Sprintf("%03d", i), numberedEvents("e", 2)[:1+i/100%2]...)
			}
			return err
		})
		startRelay(t, box, sink)
		box.awaitBacklog(100)
		testenv.AwaitCount(t, "retries that hang", 32, func() int { return len(tries.Doubled()) })
		box.commit("new", numberedEvents("e", 1)...)
		sink.await(t, "new", 1)
		assert.Len(t, tries.Doubled(), 32)

		mended.Store(true)
		close(hang)
		box.awaitBacklog(0)
		for i := range topics {
			assert.Equal(t, []string{"e0", "e1"}[:1+i/100%2], sink.ids(fmt.Sprintf("%03d", i)))
		}
	}, testdb.Plain)
}

func TestOutboxSlowPublishKeepsItsTopicAndNoTransaction(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, db *sql.DB) {
		config := outbox.Config{Lease: 2 * time.Second}
		box, entered, proceed := newOutbox(t, d, d.Open(t, 1), config), make(chan struct{}, 8), make(chan struct{})
		sink := &eventSink{before: func(topic string, _ []*message.Message) error {
			if topic == "slow" {
				entered <- struct{}{}
				<-proceed
			}
			return nil
		}}
		box.commit("slow", message.NewMessage("first", nil))
		startRelay(t, box, sink)
		<-entered
		box.commit("slow", message.NewMessage("second", nil))
		box.commit("quick", message.NewMessage("other", nil))
		sink.await(t, "quick", 1)

		startRelay(t, newOutbox(t, d, db, config), sink)
		time.Sleep(config.Lease + time.Second)
		close(proceed)
		box.awaitBacklog(0)
		assert.Equal(t, []string{"first", "second"}, sink.ids("slow"))
	}, testdb.Plain)
}

func TestOutboxSurvivesAPublisherThatNeverReturns(t *testing.T) {
	t.Parallel()
	d, db := testdb.Plain["PostgreSQL"].Create(t)
	box := newOutbox(t, d, db, outbox.Config{PublishTimeout: 200 * time.Millisecond, MaxRetryDelay: time.Millisecond, PollInterval: 10 * time.Millisecond})
	var calls, cancelled testenv.Ledger
	stuck := &eventSink{before: func(topic string, events []*message.Message) error {
		switch call := calls.Add(topic); {
		case topic == "exits" && call == 1:
			runtime.Goexit()
		case topic == "always" || call == 1:
			<-events[0].Context().Done()
			cancelled.Add(topic)
			<-t.Context().Done()
			return errors.New("too late")
		}
		return nil
	}}
	for _, topic := range []string{"always", "once", "exits"} {
		box.commit(topic, message.NewMessage(topic, nil))
	}
	startRelay(t, box, stuck)
	stuck.await(t, "once", 1)
	stuck.await(t, "exits", 1)
	testenv.AwaitCount(t, "abandoned calls", 3, func() int { return cancelled.Count("always") })
	time.Sleep(500 * time.Millisecond)
	assert.Equal(t, 3, calls.Count("always"), "abandoned calls are bounded")
	assert.Contains(t, box.log.String(), "Config.PublishTimeout")

	healthy := &eventSink{}
	startRelay(t, newOutbox(t, d, db, outbox.Config{}), healthy)
	assert.Equal(t, []string{"always"}, healthy.await(t, "always", 1))
}

func TestOutboxStopsInTimeAndHandsOver(t *testing.T) {
	t.Parallel()
	d, db := testdb.Plain["PostgreSQL"].Create(t)
	box := newOutbox(t, d, db, outbox.Config{Lease: time.Hour, PublishTimeout: time.Hour})
	var entered testenv.Ledger
	blocked := &eventSink{before: func(topic string, _ []*message.Message) error {
		entered.Add(topic)
		<-t.Context().Done()
		return nil
	}}
	box.commit("topic", message.NewMessage("e", nil))
	stop := startRelay(t, box, blocked)
	entered.AwaitKeys(t, 1)
	stop()

	next := &eventSink{}
	startRelay(t, box, next)
	assert.Equal(t, []string{"e"}, next.await(t, "topic", 1))
}

// The first relay is cut off inside Publish, and comes back after another has
// taken over.
func TestOutboxTakesOverFromARelayThatIsCutOff(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, db *sql.DB) {
		config, events := outbox.Config{Lease: time.Second}, numberedEvents("e", 200)
		distant, link := throughProxy(t, d)
		box, cutOff, thawed := newOutbox(t, d, db, outbox.Config{Lease: time.Minute}), make(chan struct{}), make(chan struct{})
		freeze := sync.OnceFunc(func() {
			link.Frozen.Store(true)
			close(cutOff)
			<-thawed
		})
		first, second := &eventSink{before: func(string, []*message.Message) error { freeze(); return nil }}, &eventSink{}
		box.commit("topic", events...)
		stop := startRelay(t, newOutbox(t, d, distant, config), first)
		<-cutOff
		startRelay(t, box, second)
		box.awaitBacklog(0)
		assert.Equal(t, eventIDs(events), second.ids("topic"))

		link.Frozen.Store(false)
		close(thawed)
		first.await(t, "topic", 1)
		stop()
		assert.Equal(t, eventIDs(events[:64]), first.ids("topic"), "it repeats only the batch that it held")
	}, testdb.Servers)
}

// A reply that never comes leaves the relay just where a freeze would: after its
// write has reached the server, and before anything else that it might send.
func TestOutboxRelayThatFreezesAtAClaimLocksNothing(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, db *sql.DB) {
		config := outbox.Config{Lease: time.Second}
		d.Params += map[bool]string{true: "default_query_exec_mode=simple_protocol"}[d.Dialect == sqlstore.Postgres]
		distant, link := throughProxy(t, d)
		box, frozen, sink := newOutbox(t, d, db, config), newOutbox(t, d, distant, config), &eventSink{}
		link.LoseReply(func(request []byte) bool {
			if strings.Contains(string(request), "INSERT INTO") {
				link.Frozen.Store(true)
			}
			return false
		})
		box.commit("topic", message.NewMessage("e", nil))
		startRelay(t, frozen, &eventSink{})
		defer link.Frozen.Store(false)
		observer := d
		observer.Params = ""
		watching := observer.Open(t, 1)
		testenv.AwaitCount(t, "leases", 1, func() int { return testdb.Count(t, watching, "SELECT count(*) FROM dedup_outbox_leases") })
		startRelay(t, box, sink)
		assert.Equal(t, []string{"e"}, sink.await(t, "topic", 1))
	}, testdb.Servers, looseReads)
}

// A restore, or a failover that loses writes, hands out sequence numbers again.
func TestOutboxNeverDeletesANewEventWithAnOldNumber(t *testing.T) {
	t.Parallel()
	d, db := testdb.Plain["PostgreSQL"].Create(t)
	box := newOutbox(t, d, db, outbox.Config{})
	sink := &eventSink{before: func(_ string, events []*message.Message) error {
		if events[0].UUID == "old" {
			testdb.Exec(t, db, "TRUNCATE dedup_outbox RESTART IDENTITY")
			box.commit("topic", message.NewMessage("new", nil))
		}
		return nil
	}}
	box.commit("topic", message.NewMessage("old", nil))
	startRelay(t, box, sink)
	sink.await(t, "topic", 1)
	box.awaitBacklog(0)
	assert.Equal(t, []string{"old", "new"}, sink.ids("topic"))
}

func TestOutboxTakesItsLargestEvent(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, db *sql.DB) {
		box, sink := newOutbox(t, d, db, outbox.Config{}), &eventSink{}
		large := message.NewMessage("large", []byte(strings.Repeat("\x00'\\", 5<<20)))
		box.commit("topic", message.NewMessage("before", nil), large, message.NewMessage("after", nil))
		startRelay(t, box, sink)
		require.Equal(t, []string{"before", "large", "after"}, sink.await(t, "topic", 3)[:3])
		assert.True(t, large.Equals(sink.events("topic")[1]))
	}, testdb.Plain)
}

func TestOutboxBoundsTheBytesInHand(t *testing.T) {
	t.Parallel()
	d, db := testdb.Plain["PostgreSQL"].Create(t)
	box, proceed := newOutbox(t, d, db, outbox.Config{Lease: time.Minute}), make(chan struct{})
	var large testenv.Ledger
	sink := &eventSink{before: func(topic string, events []*message.Message) error {
		if topic == "ordinary" {
			assert.LessOrEqual(t, len(events), 3, "a batch has at most 1 MiB")
		} else {
			large.Add(topic)
			<-proceed
		}
		return nil
	}}
	for i := range 6 {
		box.commit(fmt.Sprint(i), message.NewMessage("", make([]byte, 14<<20)))
	}
	startRelay(t, box, sink)
	large.AwaitKeys(t, 4)
	box.commit("ordinary", slices.Repeat([]*message.Message{message.NewMessage("", make([]byte, 300<<10))}, 10)...)
	sink.await(t, "ordinary", 10)
	assert.Equal(t, 4, large.Keys(), "a fifth would pass 64 MiB")
	close(proceed)
	box.awaitBacklog(0)
}
