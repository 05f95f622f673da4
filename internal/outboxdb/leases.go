package outboxdb

import (
	"context"
	"slices"
	"strconv"
	"time"

	"github.com/watermilldedup/watermill-dedup/internal/sqldb"
)

// maxReason bounds the error text that is kept for operators.
const maxReason = 1000

// Lease is a topic's row in the table of leases. A topic has one while a relay
// holds it and, with no owner, while it pauses after a failure.
type Lease struct {
	Topic    string
	Failures int64
}

// Due returns the leases that have run out, oldest first.
func (t *Tables) Due(ctx context.Context, limit int) (due []Lease, err error) {
	var topic []byte
	var failures int64
	err = t.alone(ctx, func(ctx context.Context, conn sqldb.Conn) error {
		due = nil
		return t.dialect.Query("SELECT topic, failures FROM ", t.leases, " WHERE expires_at <= ", t.dialect.Now, " ORDER BY expires_at LIMIT ", strconv.Itoa(limit)).
			Each(ctx, conn, func() { due = append(due, Lease{string(topic), failures}) }, &topic, &failures)
	})
	return due, err
}

// Claim gives owner the leases of those topics whose lease is absent or has run out.
func (t *Tables) Claim(ctx context.Context, owner int64, topics []string, length time.Duration) error {
	n, now := len(topics), t.dialect.Now
	if n == 0 {
		return nil
	}
	table := t.leases + " AS l"
	if t.innoDB {
		table = t.leases
	}
	q := t.dialect.Query("INSERT INTO ", table, " (topic, owner, expires_at, failures, reason)").Rows(
		sorted(topics),
		sqldb.Column{Ints: slices.Repeat([]int64{owner}, n)},
		sqldb.Column{Ints: slices.Repeat([]int64{length.Milliseconds()}, n), FromNow: true},
		sqldb.Column{Ints: make([]int64, n)},
		sqldb.Column{Bytes: make([][]byte, n)},
	)
	if t.innoDB {
		// Each assignment sees those before it, so expires_at must come last.
		q.Add(" ON DUPLICATE KEY UPDATE owner = IF(expires_at <= ", now, ", VALUES(owner), owner),",
			" expires_at = IF(expires_at <= ", now, ", VALUES(expires_at), expires_at)")
	} else {
		q.Add(" ON CONFLICT (topic) DO UPDATE SET owner = excluded.owner, expires_at = excluded.expires_at WHERE l.expires_at <= ", now)
	}
	return t.write(ctx, q)
}

// Renew extends those of the topics' leases that owner still has. There must be a topic.
func (t *Tables) Renew(ctx context.Context, owner int64, topics []string, length time.Duration) error {
	return t.write(ctx, whereOwned(t.extend(length), owner, topics))
}

// CheckPrimary sends a write that changes nothing. A primary that has been replaced
// goes on answering reads, and only its refusal makes the pool dial the new one.
func (t *Tables) CheckPrimary(ctx context.Context) error {
	if t.dialect.Kind == "sqlite" {
		return nil
	}
	return t.write(ctx, t.dialect.Query("DELETE FROM ", t.leases, " WHERE 1 = 0"))
}

// Release deletes those of the topics' leases that owner still has.
func (t *Tables) Release(ctx context.Context, owner int64, topics []string) error {
	if len(topics) == 0 {
		return nil
	}
	return t.write(ctx, whereOwned(t.dialect.Query("DELETE FROM ", t.leases), owner, topics))
}

// Fail turns owner's lease into a pause that every relay observes.
func (t *Tables) Fail(ctx context.Context, owner int64, lease Lease, pause time.Duration, reason string) error {
	q := t.extend(pause).Add(", owner = 0, failures = ").Int(lease.Failures).Add(", reason = ").Bytes([]byte(reason[:min(len(reason), maxReason)]))
	return t.write(ctx, whereOwned(q, owner, []string{lease.Topic}))
}

func (t *Tables) extend(length time.Duration) *sqldb.Query {
	return t.dialect.Query("UPDATE ", t.leases, " SET expires_at = ", t.dialect.Now, " + ").Int(length.Milliseconds())
}

// andHeld adds the condition that owner has the topic's lease.
func (t *Tables) andHeld(q *sqldb.Query, owner int64, topic string) *sqldb.Query {
	return q.Add(" AND (SELECT l.owner FROM ", t.leases, " l WHERE l.topic = ").Bytes([]byte(topic)).Add(") = ").Int(owner)
}

func whereOwned(q *sqldb.Query, owner int64, topics []string) *sqldb.Query {
	return q.Add(" WHERE owner = ").Int(owner).Add(" AND topic").In(sorted(topics))
}

// sorted returns topics in the order in which every relay locks their rows.
func sorted(topics []string) (column sqldb.Column) {
	for _, topic := range slices.Sorted(slices.Values(topics)) {
		column.Bytes = append(column.Bytes, []byte(topic))
	}
	return column
}
