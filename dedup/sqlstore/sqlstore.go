// Package sqlstore keeps records in PostgreSQL, MySQL, MariaDB or SQLite, in the
// table dedup_records. It takes a *sql.DB and imports no driver.
//
// It is a store like any other: a crash between an effect and its completion
// runs the work again. To commit both together, use package inbox.
package sqlstore

import (
	"bytes"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/sqldb"
	"github.com/watermilldedup/watermill-dedup/internal/transition"
)

// Dialect is a kind of database.
type Dialect string

// The dialects.
const (
	Postgres Dialect = "postgres"
	MySQL    Dialect = "mysql" // and MariaDB
	SQLite   Dialect = "sqlite"
)

// maxRounds bounds how often a row is read again after another writer won it.
const maxRounds = 50

// Config sets up a [Store]. Only Dialect is required.
type Config struct {
	// Dialect is the kind of database.
	Dialect Dialect
	// NoCreate makes a missing table an error, for those who run [Schema]
	// through their own migrations. By default it is created.
	NoCreate bool
	// PurgeInterval is how often expired rows are looked for. Default 1 min;
	// negative leaves the purge to other processes.
	PurgeInterval time.Duration
	// Logger gets failed purges. Default slog.Default().
	Logger *slog.Logger
}

// Store is a [dedup.Store] in an SQL table, timed by the database's clock.
type Store struct {
	table   *sqldb.Handle
	guesser *guesser
}

// New checks the schema, creating it if need be, and starts the purge. Any
// number of processes may do so at once. ctx covers only this call.
func New(ctx context.Context, db *sql.DB, config Config) (*Store, error) {
	table, err := sqldb.Records.Open(ctx, db, sqldb.Options{
		Dialect: string(config.Dialect), NoCreate: config.NoCreate, PurgeInterval: config.PurgeInterval, Logger: config.Logger,
	})
	if err != nil {
		return nil, fmt.Errorf("sqlstore: %w", err)
	}
	return &Store{table, newGuesser()}, nil
}

// Schema returns the SQL that creates the Store's tables.
func Schema(dialect Dialect) (string, error) { return sqldb.Records.Schema(string(dialect)) }

// Close stops the purge. It leaves the database open.
func (s *Store) Close() error {
	s.table.Close()
	return nil
}

// row is one record, and the operations of a batch that name it.
type row struct {
	id     []byte
	ops    []int // indexes into the batch
	stamp  int64 // as read; zero if there was no row
	record dedup.Record
}

// Apply implements [dedup.Store]. It reads the rows in one statement, decides in
// Go, and writes in a second, each row on the condition that nobody has written
// it since. Rows that lose that race go round again.
func (s *Store) Apply(ctx context.Context, ops []dedup.Op) ([]dedup.Reply, error) {
	replies, rows := make([]dedup.Reply, len(ops)), rowsOf(ops)
	unread := slices.DeleteFunc(slices.Clone(rows), func(r *row) bool { return s.guesser.guess(r, ops) })
	var err error
	for round := 0; len(rows) > 0 && err == nil; round++ {
		if round == maxRounds {
			err = errors.New("other writers keep changing the row")
			break
		}
		err = sqldb.Retry(ctx, func() error {
			defer func() { unread = rows }()
			if err := s.read(ctx, unread); err != nil {
				return err
			}
			rows = slices.DeleteFunc(rows, func(r *row) bool { return !r.decide(ops, replies) })
			stamp := sqldb.NewStamp()
			written, err := s.write(ctx, rows, stamp)
			rows = slices.DeleteFunc(rows, func(r *row) bool {
				if written[string(r.id)] {
					s.guesser.wrote(r, ops, stamp)
				}
				return written[string(r.id)]
			})
			return err
		})
	}
	s.guesser.learn(ops, replies)
	for _, r := range rows {
		for _, i := range r.ops {
			replies[i] = dedup.Reply{Err: fmt.Errorf("sqlstore: %w", err)}
		}
	}
	return replies, nil
}

// rowsOf groups ops by row, in key order so that concurrent batches cannot deadlock.
func rowsOf(ops []dedup.Op) []*row {
	rows, byID := make([]*row, 0, len(ops)), make(map[dedup.ID]*row, len(ops))
	for i, op := range ops {
		r := byID[op.ID]
		if r == nil {
			r = &row{id: sqldb.EncodeID(op.ID)}
			byID[op.ID], rows = r, append(rows, r)
		}
		r.ops = append(r.ops, i)
	}
	slices.SortFunc(rows, func(a, b *row) int { return bytes.Compare(a.id, b.id) })
	return rows
}

// decide applies the row's operations to it, and reports whether it changed. A
// deleted record stays as an expired row, so that its stamp still guards it.
func (r *row) decide(ops []dedup.Op, replies []dedup.Reply) (changed bool) {
	for _, i := range r.ops {
		var next dedup.Record
		if replies[i], next = transition.Apply(r.record, ops[i]); replies[i].Applied {
			r.record, changed = next, true
		}
	}
	return changed
}
