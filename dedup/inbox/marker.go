package inbox

import (
	"bytes"
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/record"
	"github.com/watermilldedup/watermill-dedup/internal/sqldb"
)

// maxMarkRounds bounds how often a marker that expires under us is inserted again.
const maxMarkRounds = 5

// unit is one unit of work, and what the latest try found out about it.
type unit struct {
	id        dedup.ID
	key       []byte
	sum       record.Sum
	retention time.Duration
	began     time.Time
	pass      *dedup.Pass // nil outside the handlers

	stamp int64       // the try's own
	fresh bool        // this try wrote its marker
	found record.Body // otherwise, the marker that was there
	err   error       // its own failure, which is no other unit's
}

// newUnit returns a unit even with an error, which serves only to report it.
func (in *Inbox) newUnit(call dedup.Call) (*unit, error) {
	u := &unit{
		id:  dedup.ID{Namespace: in.config.Namespace, Scope: call.Scope, Key: call.Key},
		sum: record.SumOf(call.Fingerprint), retention: cmp.Or(call.Retention, in.config.Retention, defaultRetention), began: time.Now(),
	}
	if u.retention < time.Millisecond {
		return u, dedup.Permanent(fmt.Errorf("inbox: Retention is %v; it must be at least 1ms", u.retention))
	}
	if err := u.id.Validate(); err != nil {
		return u, err
	}
	u.key = sqldb.EncodeID(u.id)
	return u, nil
}

// foundDone notes that another's marker stands for u.
func (u *unit) foundDone(body record.Body) {
	u.found = body
	if u.sum.Differs(body.Sum) {
		u.err = dedup.ErrConflict
	}
}

// mark writes the markers of units in tx, and returns the units that had none,
// in their own order. Of several with one key, the first stands for the rest.
func (in *Inbox) mark(ctx context.Context, tx *sql.Tx, units []*unit, stamp int64) (fresh []*unit, err error) {
	sorted := slices.Clone(units) // so that concurrent batches cannot deadlock
	slices.SortStableFunc(sorted, func(a, b *unit) int { return bytes.Compare(a.key, b.key) })
	var pending []*unit
	for i, u := range sorted {
		u.stamp, u.fresh, u.found, u.err = stamp, false, record.Body{}, nil
		if i == 0 || !bytes.Equal(u.key, sorted[i-1].key) {
			pending = append(pending, u)
		}
	}
	for round := 0; len(pending) > 0; round++ {
		if round == maxMarkRounds {
			return nil, errors.New("a marker keeps vanishing")
		}
		pending, err = in.insert(ctx, tx, pending, stamp)
		if err != nil {
			return nil, err
		}
	}

	var first *unit
	for _, u := range sorted {
		switch {
		case first == nil || !bytes.Equal(u.key, first.key):
			first = u
		case first.fresh:
			u.foundDone(record.Body{Sum: first.sum})
		case errors.Is(first.err, dedup.ErrCorrupt):
			u.err = first.err
		default:
			u.foundDone(first.found)
		}
	}
	return slices.DeleteFunc(slices.Clone(units), func(u *unit) bool { return !u.fresh }), nil
}

// insert inserts markers, waiting for any transaction that holds one of them.
// It returns the units whose old marker has gone, and that must be tried again.
func (in *Inbox) insert(ctx context.Context, tx *sql.Tx, units []*unit, stamp int64) (again []*unit, err error) {
	var ids, stamps, data sqldb.Column
	ttls := sqldb.Column{FromNow: true}
	for _, u := range units {
		ids.Bytes = append(ids.Bytes, u.key)
		stamps.Ints = append(stamps.Ints, stamp)
		ttls.Ints = append(ttls.Ints, u.retention.Milliseconds())
		data.Bytes = append(data.Bytes, record.Body{Sum: u.sum}.Encode())
	}
	t := in.table
	inserted, err := t.Query(t.InsertNew, " INTO ", t.Name, " (id, stamp, expires_at, data)").
		Rows(ids, stamps, ttls, data).Add(t.OnConflictSkip).Exec(ctx, tx)
	if err != nil || inserted == len(units) {
		for _, u := range units {
			u.fresh = err == nil
		}
		return nil, err
	}

	// A second statement, as PostgreSQL's first cannot see the rows it waited for.
	var id, stored sql.RawBytes
	var writer, left int64
	var expired [][]byte
	again = slices.Clone(units)
	err = t.Select("id, stamp, expires_at - "+t.Now+", data", t.Name, ids.Bytes).Add(t.Latest).Each(ctx, tx, func() {
		i, _ := slices.BinarySearchFunc(ids.Bytes, []byte(id), bytes.Compare)
		u := units[i]
		u.fresh = writer == stamp
		if !u.fresh && left <= 0 {
			expired = append(expired, u.key)
			return
		}
		again[i] = nil
		if body, err := record.Decode(stored); err != nil {
			u.err = fmt.Errorf("%w: %w", dedup.ErrCorrupt, err)
		} else {
			u.foundDone(body)
		}
	}, &id, &writer, &left, &stored)
	if err == nil && len(expired) > 0 {
		_, err = t.DeleteExpired(ctx, tx, expired)
	}
	return slices.DeleteFunc(again, func(u *unit) bool { return u == nil }), err
}
