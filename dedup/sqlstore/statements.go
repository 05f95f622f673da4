package sqlstore

import (
	"bytes"
	"context"
	"database/sql"
	"slices"
	"time"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/sqldb"
)

const (
	recordColumns = " (id, stamp, prior, state, owner, expires_at, data)"

	// A row is replaced only if its stamp is still the one that was read, which
	// the new row carries as prior.
	replaceReturning = ` ON CONFLICT (id) DO UPDATE SET stamp = excluded.stamp, state = excluded.state,
 owner = excluded.owner, expires_at = excluded.expires_at, data = excluded.data
 WHERE stored.stamp = excluded.prior RETURNING id`
)

func idsOf(rows []*row) [][]byte {
	ids := make([][]byte, len(rows))
	for i, r := range rows {
		ids[i] = r.id
	}
	return ids
}

// read fills rows, which are sorted. An expired row keeps only its stamp.
func (s *Store) read(ctx context.Context, conn *sql.Conn, rows []*row) error {
	if len(rows) == 0 {
		return nil
	}
	if s.noAutocommit.Load() {
		// A bare read would see an old snapshot, or leave one behind.
		return inTransaction(ctx, conn, func(tx *sql.Tx) error { return s.readOn(ctx, tx, rows) })
	}
	return s.readOn(ctx, conn, rows)
}

func (s *Store) readOn(ctx context.Context, conn sqldb.Conn, rows []*row) error {
	for _, r := range rows {
		*r = row{id: r.id, ops: r.ops}
	}
	var id, owner sql.RawBytes
	var data []byte
	var stamp, state, left int64
	return s.table.Select("id, stamp, state, owner, expires_at - "+s.table.Now+", data", s.table.Name, idsOf(rows)).Each(ctx, conn, func() {
		i, _ := slices.BinarySearchFunc(rows, []byte(id), func(r *row, id []byte) int { return bytes.Compare(r.id, id) })
		r := rows[i]
		r.stamp = stamp
		if left > 0 && dedup.State(state) != dedup.Absent {
			r.record = dedup.Record{State: dedup.State(state), Data: data, TTL: time.Duration(left) * time.Millisecond}
			copy(r.record.Owner[:], owner)
		}
	}, &id, &stamp, &state, &owner, &left, &data)
}

// write writes rows, and returns the IDs of those that nobody else had written first.
func (s *Store) write(ctx context.Context, conn *sql.Conn, rows []*row, stamp int64) (map[string]bool, error) {
	var won [][]byte
	var err error
	switch {
	case len(rows) == 0:
	case s.table.Upserts:
		won, err = s.table.Query("INSERT INTO ", s.table.Name, " AS stored", recordColumns).
			Rows(columnsOf(rows, stamp)...).Add(replaceReturning).IDs(ctx, conn)
	case len(rows) == 1 && !s.noAutocommit.Load():
		won, err = s.writeOneMySQL(ctx, conn, rows, stamp)
	default:
		won, err = s.writeAndReadBack(ctx, conn, rows, stamp)
	}
	if err != nil {
		return nil, err
	}
	written := make(map[string]bool, len(won))
	for _, id := range won {
		written[string(id)] = true
	}
	return written, nil
}

// columnsOf returns the values of rows, for recordColumns.
func columnsOf(rows []*row, stamp int64) []sqldb.Column {
	var stamps, priors, states, owners, data sqldb.Column
	ttls := sqldb.Column{FromNow: true}
	for _, r := range rows {
		var owner []byte
		if r.record.Owner != (dedup.Owner{}) {
			owner = r.record.Owner[:]
		}
		stamps.Ints = append(stamps.Ints, stamp)
		priors.Ints = append(priors.Ints, r.stamp)
		states.Ints = append(states.Ints, int64(r.record.State))
		owners.Bytes = append(owners.Bytes, owner)
		ttls.Ints = append(ttls.Ints, (r.record.TTL + time.Millisecond - 1).Milliseconds())
		data.Bytes = append(data.Bytes, r.record.Data)
	}
	return []sqldb.Column{{Bytes: idsOf(rows)}, stamps, priors, states, owners, ttls, data}
}
