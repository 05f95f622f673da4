package outboxdb

import (
	"context"
	"strconv"
	"time"

	"github.com/watermilldedup/watermill-dedup/internal/sqldb"
)

// Backlog counts the committed events, and gives the age of the oldest.
func (t *Tables) Backlog(ctx context.Context) (events int64, age time.Duration, err error) {
	var millis int64
	err = t.readCommitted(ctx, func(ctx context.Context, conn sqldb.Conn) error {
		return t.dialect.Query("SELECT count(*), coalesce(", t.dialect.Now, " - min(added_at), 0) FROM ", t.events).
			Each(ctx, conn, func() {}, &events, &millis)
	})
	return events, ageOf(millis), err
}

// TopicBacklog is what waits on one topic.
type TopicBacklog struct {
	Topic    string
	Events   int64
	Age      time.Duration
	FirstID  string // It names the event that leaves next.
	Failures int64
	Reason   string // It is the error of the latest failure.
}

// Topics returns the backlogs of the limit topics whose events are oldest.
func (t *Tables) Topics(ctx context.Context, limit int) (topics []TopicBacklog, err error) {
	var topic, id, reason []byte
	var events, millis, failures int64
	err = t.readCommitted(ctx, func(ctx context.Context, conn sqldb.Conn) error {
		topics = nil
		return t.dialect.Query("SELECT b.topic, b.waiting, ", t.dialect.Now, " - b.oldest, e.id, coalesce(l.failures, 0), l.reason",
			" FROM (SELECT topic, count(*) AS waiting, min(added_at) AS oldest, min(seq) AS head FROM ", t.events,
			" GROUP BY topic ORDER BY head LIMIT ", strconv.Itoa(limit), ") b",
			" JOIN ", t.events, " e ON e.topic = b.topic AND e.seq = b.head",
			" LEFT JOIN ", t.leases, " l ON l.topic = b.topic ORDER BY b.head").
			Each(ctx, conn, func() {
				topics = append(topics, TopicBacklog{string(topic), events, ageOf(millis), string(id), failures, string(reason)})
			}, &topic, &events, &millis, &id, &failures, &reason)
	})
	return topics, err
}

// Discard deletes the oldest event of a topic that has the ID, and ends the
// topic's pause. It reports whether there was one.
func (t *Tables) Discard(ctx context.Context, topic, id string) (found bool, err error) {
	var e Entry
	err = t.readCommitted(ctx, func(ctx context.Context, conn sqldb.Conn) error {
		return t.dialect.Query("SELECT seq, stamp FROM ", t.events, " WHERE topic = ").Bytes([]byte(topic)).
			Add(" AND id = ").Bytes([]byte(id)).Add(" ORDER BY seq LIMIT 1").
			Each(ctx, conn, func() { found = true }, &e.seq, &e.stamp)
	})
	if err != nil || !found {
		return false, err
	}
	if err := t.Delete(ctx, topic, []Entry{e}); err != nil {
		return false, err
	}
	return true, t.Release(ctx, 0, []string{topic})
}

// ageOf allows for a clock that has been set back.
func ageOf(millis int64) time.Duration { return time.Duration(max(millis, 0)) * time.Millisecond }
