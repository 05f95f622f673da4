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

	// MySQL assigns from left to right, so stamp comes last.
	replaceMySQL = ` ON DUPLICATE KEY UPDATE
 state = IF(stamp = VALUES(prior), VALUES(state), state),
 owner = IF(stamp = VALUES(prior), VALUES(owner), owner),
 expires_at = IF(stamp = VALUES(prior), VALUES(expires_at), expires_at),
 data = IF(stamp = VALUES(prior), VALUES(data), data),
 stamp = IF(stamp = VALUES(prior), VALUES(stamp), stamp)`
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
		won, err = s.insert("INSERT", rows, stamp).Add(replaceReturning).IDs(ctx, conn)
	case len(rows) == 1:
		won, err = s.writeAllMySQL(ctx, conn, rows, stamp)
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

func (s *Store) insert(verb string, rows []*row, stamp int64) *sqldb.Query {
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
	statement := s.table.Query(verb, " INTO ", s.table.Name)
	if s.table.Upserts {
		statement.Add(" AS stored")
	}
	return statement.Add(recordColumns).Rows(sqldb.Column{Bytes: idsOf(rows)}, stamps, priors, states, owners, ttls, data)
}

// writeAllMySQL returns the rows' IDs if it is sure to have written them all.
// MySQL's row count names no rows, and depends on clientFoundRows; but under
// either setting, only success counts one for each new row, or two for each old.
func (s *Store) writeAllMySQL(ctx context.Context, conn sqldb.Conn, rows []*row, stamp int64) (won [][]byte, err error) {
	fresh := slices.DeleteFunc(slices.Clone(rows), func(r *row) bool { return r.stamp != 0 })
	old := slices.DeleteFunc(slices.Clone(rows), func(r *row) bool { return r.stamp == 0 })
	var inserted, replaced int
	if len(fresh) > 0 {
		inserted, err = s.insert(s.table.InsertNew, fresh, stamp).Exec(ctx, conn)
	}
	if len(old) > 0 && err == nil {
		replaced, err = s.insert("INSERT", old, stamp).Add(replaceMySQL).Exec(ctx, conn)
	}
	if err != nil || inserted != len(fresh) || replaced != 2*len(old) {
		return nil, err
	}
	return idsOf(rows), nil
}

// writeAndReadBack writes in a transaction, whose locks keep the rows as they
// are in case it must read which of them are its own.
func (s *Store) writeAndReadBack(ctx context.Context, conn *sql.Conn, rows []*row, stamp int64) ([][]byte, error) {
	tx, err := conn.BeginTx(ctx, nil)
	if err != nil {
		return nil, err
	}
	defer tx.Rollback() //nolint:errcheck // nothing is left to undo after a commit
	won, err := s.writeAllMySQL(ctx, tx, rows, stamp)
	if won == nil && err == nil {
		var id []byte
		var writer int64
		err = s.table.Select("id, stamp", s.table.Name, idsOf(rows)).Each(ctx, tx, func() {
			if writer == stamp {
				won = append(won, id)
			}
		}, &id, &writer)
	}
	if err != nil {
		return nil, err
	}
	return won, tx.Commit()
}
