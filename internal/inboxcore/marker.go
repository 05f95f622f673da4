package inboxcore

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/record"
	"github.com/watermilldedup/watermill-dedup/internal/sqldb"
)

// maxMarkRounds bounds how often a marker that expires under us is inserted again.
const maxMarkRounds = 5

const markerColumns = " (id, stamp, expires_at, data)"

// markers is the inbox's table.
type markers struct {
	table *sqldb.Handle
	lease time.Duration // This is how long a pending marker holds its key.
	log   *slog.Logger
	lone  loneStatements
}

// marking is one try's markers.
//
// Where a transaction can be committed before its work has ended, as DDL does on
// MySQL, they are first written as pending: see [pendingStamp]. A pending marker
// makes duplicates wait for the length of a lease, and never says that the work
// is done. Only [marking.seal] does, after the work.
type marking struct {
	*markers
	stamp   int64
	pending bool
	own     bool // The transaction is on the inbox's own pool.

	units  []*unit
	sorted []*unit // Markers are written in key order, so that batches cannot deadlock.
	absent []*unit // These, one for each key, have yet to be inserted or found.
}

func (m *markers) newMarking(units []*unit, pending bool) *marking {
	for _, u := range units {
		u.finding = finding{}
	}
	sorted, absent := units, units
	if len(units) > 1 {
		sorted = slices.Clone(units)
		slices.SortStableFunc(sorted, func(a, b *unit) int { return bytes.Compare(a.key, b.key) })
		absent = slices.CompactFunc(slices.Clone(sorted), func(a, b *unit) bool { return bytes.Equal(a.key, b.key) })
	}
	return &marking{markers: m, stamp: sqldb.NewStamp(), pending: pending, units: units, sorted: sorted, absent: absent}
}

// firstStamp is the stamp with which u's marker is inserted.
func (m *marking) firstStamp(u *unit) int64 {
	if m.pending {
		return pendingStamp(m.stamp, u.retention-m.lease)
	}
	return m.stamp
}

// firstData is the data with which u's marker is inserted.
func (m *marking) firstData(u *unit) []byte {
	if m.pending {
		return pendingData(record.Body{Sum: u.sum})
	}
	return record.Body{Sum: u.sum}.Encode()
}

// insert returns the statement that inserts the absent markers. It waits for any
// transaction that holds one of them.
func (m *marking) insert() *sqldb.Query {
	if len(m.absent) == 1 && m.own && m.lone.insert != nil {
		return m.insertLone(m.absent[0])
	}
	return m.insertSkipping()
}

// insertSkipping is [marking.insert] for any number of markers, in any transaction.
func (m *marking) insertSkipping() *sqldb.Query { return m.insertAll().Add(m.table.OnConflictSkip) }

// insertAll is the start of [marking.insertSkipping]. On PostgreSQL it is a statement too,
// which fails if one of the markers exists.
func (m *marking) insertAll() *sqldb.Query {
	count := len(m.absent)
	stamps := sqldb.Column{Ints: make([]int64, count)}
	ttls := sqldb.Column{Ints: make([]int64, count), FromNow: true}
	data := sqldb.Column{Bytes: make([][]byte, count)}
	for i, u := range m.absent {
		stamps.Ints[i] = m.firstStamp(u)
		ttls.Ints[i] = u.retention.Milliseconds()
		data.Bytes[i] = m.firstData(u)
	}
	t := m.table
	return t.Query(t.InsertNew, " INTO ", t.Name, markerColumns).Rows(sqldb.Column{Bytes: keysOf(m.absent)}, stamps, ttls, data)
}

// complete goes on from the row count of [marking.insert]. It returns the units
// that had no marker, in their own order.
func (m *marking) complete(ctx context.Context, tx sqldb.Session, inserted int) (fresh []*unit, err error) {
	for round := 1; inserted < len(m.absent); round++ {
		if err := m.readBack(ctx, tx); err != nil {
			return nil, err
		}
		if len(m.absent) == 0 {
			break
		}
		if round == maxMarkRounds {
			return nil, errors.New("a marker keeps vanishing")
		}
		inserted, err = tx.Exec(ctx, m.insert())
		if err != nil {
			return nil, err
		}
	}
	for _, u := range m.absent {
		u.fresh = true
	}
	m.shareFindings()
	return slices.DeleteFunc(slices.Clone(m.units), func(u *unit) bool { return !u.fresh }), nil
}

// readBack finds out whose the absent markers are, and leaves absent those that
// have gone or expired. It is a second statement because PostgreSQL's insert
// cannot see the rows that it waited for.
func (m *marking) readBack(ctx context.Context, tx sqldb.Session) error {
	var id, stored []byte
	var writer, left int64
	var expired [][]byte
	var deletes []*sqldb.Query
	t, keys, again := m.table, keysOf(m.absent), slices.Clone(m.absent)
	err := tx.Each(ctx, t.Select("id, stamp, expires_at - "+t.Now+", data", t.Name, keys).Add(t.Latest), func() {
		i, _ := slices.BinarySearchFunc(keys, id, bytes.Compare)
		u := m.absent[i]
		switch {
		case writer == m.firstStamp(u):
			u.fresh = true
		case left <= 0:
			expired = append(expired, u.key)
			return
		case writer < 0 && left <= earlyBy(writer).Milliseconds():
			deletes = append(deletes, t.Query("DELETE FROM ", t.Name).WhereID([][]byte{u.key}).Add(" AND stamp = ").Int(writer))
			return
		case writer < 0:
			u.err = dedup.ErrBusy
		default:
			if body, err := record.Decode(stored); err != nil {
				u.err = fmt.Errorf("%w: %w", dedup.ErrCorrupt, err)
			} else {
				u.foundDone(body)
			}
		}
		again[i] = nil
	}, &id, &writer, &left, &stored)
	if err != nil {
		return err
	}
	if len(expired) > 0 {
		deletes = append(deletes, t.DeleteExpired(expired))
	}
	for _, statement := range deletes {
		if _, err := tx.Exec(ctx, statement); err != nil {
			return err
		}
	}
	m.absent = slices.DeleteFunc(again, func(u *unit) bool { return u == nil })
	return nil
}

// shareFindings lets the first of several units with one key stand for the rest.
func (m *marking) shareFindings() {
	var first *unit
	for _, u := range m.sorted {
		switch {
		case first == nil || !bytes.Equal(u.key, first.key):
			first = u
		case first.fresh:
			u.foundDone(record.Body{Sum: first.sum})
		case first.busy(), errors.Is(first.err, dedup.ErrCorrupt):
			u.err = first.err
		default:
			u.foundDone(first.found)
		}
	}
}

// execFunc runs a statement, and returns its row count.
type execFunc func(context.Context, *sqldb.Query) (int, error)

// seal makes the fresh units' markers final, and stores a lone unit's result.
func (m *marking) seal(ctx context.Context, exec execFunc, fresh []*unit) error {
	if len(fresh) == 0 || !m.pending && len(fresh[0].result) == 0 {
		return nil
	}
	if len(fresh) == 1 && len(fresh[0].result) == 0 && m.own && m.lone.seal != nil {
		return changeAll(ctx, exec, m.sealLone(fresh[0]), 1)
	}
	return changeAll(ctx, exec, m.sealAll(fresh), len(fresh))
}

// sealAll returns [marking.seal]'s statement for any number of markers, in any transaction.
func (m *marking) sealAll(fresh []*unit) *sqldb.Query {
	update := m.table.Query("UPDATE ", m.table.Name, " SET stamp = ").Int(m.stamp)
	if len(fresh) == 1 {
		body := record.Body{Sum: fresh[0].sum}
		body.Kind, body.Payload = record.ForResult(fresh[0].result)
		update.Add(", data = ").Bytes(sealedData(body))
	} else {
		// Only MySQL has pending batches. This function of its replaces the first byte.
		update.Add(", data = INSERT(data, 1, 1, ").Bytes([]byte{recordVersion}).Add(")")
	}
	return m.whereOurs(update, fresh)
}

// finish seals the markers of work that has succeeded in a transaction of ours. It
// deletes those of unguarded units instead, so that they can run again.
func (m *marking) finish(ctx context.Context, exec execFunc, fresh []*unit) error {
	var guarded, unguarded []*unit
	for _, u := range fresh {
		u.unguarded = u.watch.TookTransaction()
		if u.unguarded {
			unguarded = append(unguarded, u)
		} else {
			guarded = append(guarded, u)
		}
	}
	if len(unguarded) > 0 {
		remove := m.whereOurs(m.table.Query("DELETE FROM ", m.table.Name), unguarded)
		if err := changeAll(ctx, exec, remove, len(unguarded)); err != nil {
			return err
		}
	}
	return m.seal(ctx, exec, guarded)
}

// changeAll runs a statement that names count markers of this try. It fails if any
// is gone, which shows that the database undid the transaction.
func changeAll(ctx context.Context, exec execFunc, statement *sqldb.Query, count int) error {
	changed, err := exec(ctx, statement)
	if err == nil && changed != count {
		return errRolledBack
	}
	return err
}

// whereOurs limits statement to the markers of units that are as this try inserted them.
func (m *marking) whereOurs(statement *sqldb.Query, units []*unit) *sqldb.Query {
	stamps := make([]int64, len(units))
	for i, u := range units {
		stamps[i] = m.firstStamp(u)
	}
	slices.Sort(stamps)
	statement.WhereID(keysOf(units)).Add(" AND stamp IN (").Int(stamps[0])
	for _, stamp := range slices.Compact(stamps)[1:] {
		statement.Add(", ").Int(stamp)
	}
	return statement.Add(")")
}

// committed reports whether u's marker has been committed with stamp.
func (m *marking) committed(ctx context.Context, u *unit, stamp int64) (found bool, err error) {
	var stored int64
	err = sqldb.Retry(ctx, func() error {
		return m.table.Read(ctx, m.table.Select("stamp", m.table.Name, [][]byte{u.key}), func() { found = stored == stamp }, &stored)
	})
	return found, err
}

// withdraw deletes pending markers that were committed although their work
// failed, so that its retry need not wait for their lease to end.
func (m *marking) withdraw(ctx context.Context, fresh []*unit) {
	if !m.pending || len(fresh) == 0 {
		return
	}
	ctx, cancel := detached(ctx)
	defer cancel()
	// The read comes first because a delete would wait for a duplicate that is running.
	if found, _ := m.committed(ctx, fresh[0], m.firstStamp(fresh[0])); !found {
		return
	}
	t := m.table
	err := sqldb.Retry(ctx, func() error {
		_, err := t.Write(ctx, m.whereOurs(t.Query("DELETE FROM ", t.Name), fresh))
		return err
	})
	m.log.Error("dedup: part of a failed inbox transaction was committed, and its retry will repeat that part; keep DDL and COMMIT out of handlers",
		"scope", fresh[0].id.Scope, "retry_delayed", err != nil)
}
