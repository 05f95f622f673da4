package outboxdb

import (
	"cmp"
	"context"
	"slices"
	"strconv"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/watermilldedup/watermill-dedup/internal/sqldb"
)

const (
	// BatchBytes bounds a batch of more than one event.
	BatchBytes = 1 << 20
	// batchEvents is below the 1,000 values at which MariaDB turns a list into a
	// join, which may read, and wait for, rows that are not in the list.
	batchEvents = 990
	// topicsPerPage is how many topics one statement visits.
	topicsPerPage = 256
)

// Entry names an event. A restore or a failover can hand out a sequence number
// again, and the random stamp tells the new event from the old.
type Entry struct {
	seq, stamp int64
	Size       int64
}

// Batch returns as many of the first n entries as go in one statement, and at
// least one.
func Batch(entries []Entry, n int) []Entry {
	entries = entries[:min(len(entries), n, batchEvents)]
	var bytes int64
	for i, entry := range entries {
		bytes += entry.Size
		if i > 0 && bytes > BatchBytes {
			return entries[:i]
		}
	}
	return entries
}

// Unleased reads a page of the topics that have events, starting at from, and
// returns those that have no lease. next is empty after the last page.
func (t *Tables) Unleased(ctx context.Context, from string) (topics []string, next string, err error) {
	var topic []byte
	var leases, seen int
	err = t.alone(ctx, func(ctx context.Context, conn sqldb.Conn) error {
		topics, seen = nil, 0
		return t.topicsFrom(from).
			Add(" SELECT topic, (SELECT count(*) FROM ", t.leases, " l WHERE l.topic = page.topic) FROM page WHERE topic IS NOT NULL ORDER BY topic").
			Each(ctx, conn, func() {
				seen++
				if leases == 0 {
					topics = append(topics, string(topic))
				}
			}, &topic, &leases)
	})
	if seen == topicsPerPage {
		next = string(topic) + "\x00"
	}
	return topics, next, err
}

// topicsFrom starts a statement in which "page" holds topics. It jumps through
// the index from topic to topic, whatever the length of their backlogs.
func (t *Tables) topicsFrom(from string) *sqldb.Query {
	limit := strconv.Itoa(topicsPerPage)
	if t.innoDB {
		return t.dialect.Query("WITH page AS (SELECT topic FROM ", t.events, " WHERE topic >= ").Bytes([]byte(from)).
			Add(" GROUP BY topic ORDER BY topic LIMIT ", limit, ")")
	}
	return t.dialect.Query("WITH RECURSIVE page (topic, n) AS (SELECT (SELECT topic FROM ", t.events, " WHERE topic >= ").Bytes([]byte(from)).
		Add(" ORDER BY topic LIMIT 1), 1 UNION ALL SELECT (SELECT e.topic FROM ", t.events, " e WHERE e.topic > page.topic ORDER BY e.topic LIMIT 1), n + 1",
			" FROM page WHERE page.topic IS NOT NULL AND n < ", limit, ")")
}

// List returns the oldest events of a topic, or none unless owner has its lease.
func (t *Tables) List(ctx context.Context, owner int64, topic string, limit int) (entries []Entry, err error) {
	var e Entry
	err = t.readCommitted(ctx, func(ctx context.Context, conn sqldb.Conn) error {
		entries = nil
		q := t.dialect.Query("SELECT seq, stamp, size FROM ", t.events, t.forceIndex(t.topicIndex), " WHERE topic = ").Bytes([]byte(topic))
		return t.andHeld(q, owner, topic).Add(" ORDER BY seq LIMIT ", strconv.Itoa(limit)).
			Each(ctx, conn, func() { entries = append(entries, e) }, &e.seq, &e.stamp, &e.Size)
	})
	return entries, err
}

// Read returns those events of a batch that are still there, or none unless owner
// has the topic's lease.
func (t *Tables) Read(ctx context.Context, owner int64, topic string, batch []Entry) (events []*message.Message, err error) {
	var id, data []byte
	var corrupt error
	err = t.readCommitted(ctx, func(ctx context.Context, conn sqldb.Conn) error {
		events, corrupt = nil, nil
		q := whereIn(t.dialect.Query("SELECT id, data FROM ", t.events, t.forceIndex("PRIMARY")), topic, batch)
		return t.andHeld(q, owner, topic).Add(" ORDER BY seq").Each(ctx, conn, func() {
			event, err := decode(string(id), data)
			events, corrupt = append(events, event), cmp.Or(corrupt, err)
		}, &id, &data)
	})
	return events, cmp.Or(err, corrupt)
}

// Delete deletes a batch, whoever has the lease by now.
func (t *Tables) Delete(ctx context.Context, topic string, batch []Entry) error {
	q := t.dialect.Query("DELETE FROM ", t.events)
	if t.innoDB {
		// Only this form of DELETE takes an index hint.
		q = t.dialect.Query("DELETE ", t.events, " FROM ", t.events, t.forceIndex("PRIMARY"))
	}
	return t.write(ctx, whereIn(q, topic, batch))
}

// forceIndex keeps InnoDB from scanning the table when a statement touches most
// of it. A DELETE that scans waits for every row that is not yet committed.
func (t *Tables) forceIndex(name string) string {
	if !t.innoDB {
		return ""
	}
	return " FORCE INDEX (" + name + ")"
}

func whereIn(q *sqldb.Query, topic string, batch []Entry) *sqldb.Query {
	seqs, stamps := make([]int64, len(batch)), make([]int64, len(batch))
	for i, entry := range batch {
		seqs[i], stamps[i] = entry.seq, entry.stamp
	}
	return q.Add(" WHERE topic = ").Bytes([]byte(topic)).
		Add(" AND seq").In(sqldb.Column{Ints: seqs}).
		Add(" AND stamp").In(sqldb.Column{Ints: slices.Compact(stamps)})
}
