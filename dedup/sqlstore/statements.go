package sqlstore

import (
	"bytes"
	"context"
	"database/sql"
	"slices"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/sqldb"
)

const (
	insertRecords = "INSERT INTO dedup_records (id, stamp, prior, state, owner, expires_at, data)"

	// A row is replaced only if its stamp is still the one that was read, which
	// the new row carries as prior.
	replaceReturning = ` ON CONFLICT (id) DO UPDATE SET stamp = excluded.stamp, state = excluded.state,
 owner = excluded.owner, expires_at = excluded.expires_at, data = excluded.data
 WHERE dedup_records.stamp = excluded.prior RETURNING id`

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

// read fills rows, which are sorted, and returns the database's time.
func (s *Store) read(ctx context.Context, rows []*row) (now int64, err error) {
	for _, r := range rows {
		*r = row{id: r.id, ops: r.ops}
	}
	var id, owner sql.RawBytes
	var data []byte
	var stamp, state, expires int64
	err = s.table.Query("SELECT id, stamp, state, owner, expires_at, data FROM dedup_records").WhereID(idsOf(rows)).
		Add(" UNION ALL SELECT NULL, 0, 0, NULL, ", s.table.Now, ", NULL").
		Each(ctx, s.table.DB, func() {
			i, found := slices.BinarySearchFunc(rows, []byte(id), func(r *row, id []byte) int { return bytes.Compare(r.id, id) })
			if !found {
				now = expires
				return
			}
			r := rows[i]
			r.stamp, r.expires, r.record = stamp, expires, dedup.Record{State: dedup.State(state), Data: data}
			copy(r.record.Owner[:], owner)
		}, &id, &stamp, &state, &owner, &expires, &data)
	return now, err
}

// write writes rows, and returns the IDs of those that nobody else had written first.
func (s *Store) write(ctx context.Context, rows []*row) (map[string]bool, error) {
	if len(rows) == 0 {
		return nil, nil
	}
	stamp, ids := sqldb.NewStamp(), idsOf(rows)
	var stamps, priors, states, owners, expiries, data sqldb.Column
	for _, r := range rows {
		stamps.Ints = append(stamps.Ints, stamp)
		priors.Ints = append(priors.Ints, r.stamp)
		states.Ints = append(states.Ints, int64(r.record.State))
		expiries.Ints = append(expiries.Ints, r.expires)
		data.Bytes = append(data.Bytes, r.record.Data)
		if owners.Bytes = append(owners.Bytes, nil); r.record.Owner != (dedup.Owner{}) {
			owners.Bytes[len(owners.Bytes)-1] = r.record.Owner[:]
		}
	}
	insert := s.table.Query(insertRecords).Rows(sqldb.Column{Bytes: ids}, stamps, priors, states, owners, expiries, data)

	var won [][]byte
	var err error
	if s.table.Upserts {
		won, err = insert.Add(replaceReturning).IDs(ctx, s.table.DB)
	} else {
		won, err = s.writeAndReadBack(ctx, insert.Add(replaceMySQL), ids, stamp)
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

// writeAndReadBack is for MySQL, whose row count depends on clientFoundRows and
// names no rows. The write's locks keep the rows as they are until they are read.
func (s *Store) writeAndReadBack(ctx context.Context, write *sqldb.Query, ids [][]byte, stamp int64) (won [][]byte, err error) {
	tx, err := s.table.DB.BeginTx(ctx, nil)
	if err != nil {
		return nil, err
	}
	defer tx.Rollback() //nolint:errcheck // nothing is left to undo after a commit
	changed, err := write.Exec(ctx, tx)
	if won = ids; err == nil && changed != 2*len(ids) { // two for each row means that all were replaced
		var id []byte
		var found int64
		won = nil
		err = s.table.Query("SELECT id, stamp FROM dedup_records").WhereID(ids).Each(ctx, tx, func() {
			if found == stamp {
				won = append(won, id)
			}
		}, &id, &found)
	}
	if err != nil {
		return nil, err
	}
	return won, tx.Commit()
}
