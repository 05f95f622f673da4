package inboxcore

import (
	"context"
	"encoding/hex"

	"github.com/watermilldedup/watermill-dedup/internal/record"
	"github.com/watermilldedup/watermill-dedup/internal/sqldb"
)

// loneStatements insert and seal the marker of a unit that has a transaction of
// ours to itself. Where one is nil, the statement for many markers serves.
type loneStatements struct {
	insert, seal *sqldb.Statement
	// inHex is whether bytes travel as hex. MySQL converts a parameter between the
	// session's character sets, and so could change a key.
	inHex bool
}

func newLoneStatements(ctx context.Context, t *sqldb.Handle) (lone loneStatements) {
	into := t.InsertNew + " INTO " + t.Name + markerColumns
	switch t.Kind {
	case "postgres":
		lone.insert = sqldb.NewStatement(into, " VALUES ($1, $2, ", t.Now, " + $3, $4)", t.OnConflictSkip)
	case "mysql":
		// A user who may only read cannot prepare these, and neither can some proxies.
		lone.insert, _ = t.Prepare(ctx, into, " VALUES (UNHEX(?), ?, ", t.Now, " + ?, UNHEX(?))")
		lone.seal, _ = t.Prepare(ctx, "UPDATE ", t.Name, " SET stamp = ?, data = UNHEX(?) WHERE id = UNHEX(?) AND stamp = ?")
		lone.inHex = true
	}
	return lone
}

// bytes returns value as an argument.
func (l *loneStatements) bytes(value []byte) any {
	switch {
	case l.inHex:
		return hex.EncodeToString(value)
	case value == nil:
		return []byte{} // Drivers would send NULL.
	}
	return value
}

func (m *marking) insertLone(u *unit) *sqldb.Query {
	return m.lone.insert.With(m.insertSkipping, m.lone.bytes(u.key), m.firstStamp(u), u.retention.Milliseconds(), m.lone.bytes(m.firstData(u)))
}

// sealLone is for a unit with no result.
func (m *marking) sealLone(u *unit) *sqldb.Query {
	plain := func() *sqldb.Query { return m.sealAll([]*unit{u}) }
	return m.lone.seal.With(plain, m.stamp, m.lone.bytes(sealedData(record.Body{Sum: u.sum})), m.lone.bytes(u.key), m.firstStamp(u))
}
