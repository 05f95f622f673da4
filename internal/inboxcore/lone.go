package inboxcore

import (
	"context"
	"database/sql"
	"encoding/hex"

	"github.com/watermilldedup/watermill-dedup/internal/record"
	"github.com/watermilldedup/watermill-dedup/internal/sqldb"
)

// loneStatements insert and seal the marker of a unit that has a transaction to
// itself. They exist on MySQL only, whose driver keeps no statements by itself.
//
// Bytes travel as hex, because the server converts a parameter between the
// session's character sets, and so could change a key.
type loneStatements struct{ insert, seal *sql.Stmt }

// prepareLone leaves out what cannot be prepared, as by a user who may only read
// or behind some proxies. The statements for many markers then serve for one too.
func prepareLone(ctx context.Context, t *sqldb.Handle) (lone loneStatements) {
	if t.Kind != "mysql" {
		return lone
	}
	lone.insert, _ = t.Prepare(ctx, t.InsertNew, " INTO ", t.Name, " (id, stamp, expires_at, data) VALUES (UNHEX(?), ?, ", t.Now, " + ?, UNHEX(?))")
	lone.seal, _ = t.Prepare(ctx, "UPDATE ", t.Name, " SET stamp = ?, data = UNHEX(?) WHERE id = UNHEX(?) AND stamp = ?")
	return lone
}

func (m *marking) insertLone(u *unit) *sqldb.Query {
	return sqldb.Bind(m.lone.insert, hex.EncodeToString(u.key), m.firstStamp(u), u.retention.Milliseconds(), hex.EncodeToString(m.firstData(u)))
}

// sealLone is for a unit with no result.
func (m *marking) sealLone(u *unit) *sqldb.Query {
	data := sealedData(record.Body{Sum: u.sum})
	return sqldb.Bind(m.lone.seal, m.stamp, hex.EncodeToString(data), hex.EncodeToString(u.key), m.firstStamp(u))
}
