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
	"database/sql/driver"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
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

// maxBadConns bounds how many connections a batch tries when the driver says that
// it sent nothing, or the server that it is no longer the primary.
const maxBadConns = 3

// Config sets up a [Store]. Only Dialect is required.
type Config struct {
	// Dialect is the kind of database.
	Dialect Dialect
	// Schema is the PostgreSQL schema or MySQL database that holds the tables. It
	// must exist. Default the one in which New finds or creates them.
	Schema string
	// TablePrefix starts the tables' names: up to 32 lower-case letters, digits
	// and underscores. Default "dedup_".
	TablePrefix string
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
//
// It may share its *sql.DB with the handlers. While it holds as many claims as
// SetMaxOpenConns allows connections, it keeps one connection for itself, so that
// renewals and completions do not wait behind them. Stores on one *sql.DB share
// that connection. A pool of one has none to spare, and neither has a pool of two
// once it has been full for five seconds in which no claim ended. There the Store
// waits for a handler to let go, ahead of the other handlers.
//
// SQLite has one writer, so no lease is renewed while a transaction is writing
// to the same file. The Store goes ahead of waiting inbox transactions of this
// process, but each of those must end within two seconds and a fifth of the
// lease. For longer ones, give the Store a file of its own.
type Store struct {
	table   *sqldb.Handle
	pool    *pool
	guesser *guesser
	closing sync.Once
	// noAutocommit is whether a MySQL session has been seen with autocommit off.
	// Every statement is then put in a transaction.
	noAutocommit atomic.Bool
}

// New checks the schema, creating it if need be, and starts the purge. Any
// number of processes may do so at once. ctx covers only this call.
func New(ctx context.Context, db *sql.DB, config Config) (*Store, error) {
	table, err := sqldb.Records.Open(ctx, db, sqldb.Options{
		Dialect: string(config.Dialect), Names: config.names(), NoCreate: config.NoCreate, PurgeInterval: config.PurgeInterval, Logger: config.Logger,
	})
	if err != nil {
		return nil, fmt.Errorf("sqlstore: %w", err)
	}
	s := &Store{table: table, pool: joinPool(db), guesser: newGuesser()}
	if table.LooseTransactions {
		if err := s.checkAutocommit(ctx, db); err != nil {
			_ = s.Close()
			return nil, fmt.Errorf("sqlstore: %w", err)
		}
	}
	return s, nil
}

// Schema returns the SQL that creates the Store's tables.
func Schema(dialect Dialect) (string, error) { return SchemaFor(Config{Dialect: dialect}) }

// SchemaFor is [Schema] for a config's Dialect, Schema and TablePrefix.
func SchemaFor(config Config) (string, error) {
	return sqldb.Records.Schema(string(config.Dialect), config.names())
}

func (c Config) names() sqldb.Names { return sqldb.Names{Schema: c.Schema, Prefix: c.TablePrefix} }

// Close stops the purge and gives back the connection that the Store may be
// keeping. It leaves the database open.
func (s *Store) Close() error {
	s.table.Close()
	s.closing.Do(s.pool.leave)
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
	for try := 1; len(rows) > 0; try++ {
		conn, err := s.pool.borrow(ctx)
		if err != nil {
			fail(rows, replies, err)
			break
		}
		rows, err = s.applyOn(ctx, conn, rows, ops, replies)
		fail(rows, replies, err)
		s.pool.noteClaims(ops, replies)
		s.pool.giveBack(conn, err)
		unsent := errors.Is(err, driver.ErrBadConn) || sqldb.ReadOnly(err)
		if !unsent || try == maxBadConns {
			break
		}
	}
	s.guesser.learn(ops, replies)
	return replies, nil
}

// applyOn does Apply's work on one connection. After an error it returns the
// rows that it has not finished.
func (s *Store) applyOn(ctx context.Context, conn *sql.Conn, rows []*row, ops []dedup.Op, replies []dedup.Reply) ([]*row, error) {
	if slices.ContainsFunc(ops, func(op dedup.Op) bool { return op.Verb != dedup.Read }) {
		unlock, err := s.table.LockWrites(ctx)
		if err != nil {
			return rows, err
		}
		defer unlock()
	}
	unread := slices.DeleteFunc(slices.Clone(rows), func(r *row) bool { return s.guesser.guess(r, ops) })
	for round := 0; len(rows) > 0; round++ {
		if round == maxRounds {
			return rows, errors.New("other writers keep changing the row")
		}
		err := sqldb.Retry(ctx, func() error {
			defer func() { unread = rows }()
			if err := s.read(ctx, conn, unread); err != nil {
				return err
			}
			rows = slices.DeleteFunc(rows, func(r *row) bool { return !r.decide(ops, replies) })
			stamp := sqldb.NewStamp()
			written, err := s.write(ctx, conn, rows, stamp)
			rows = slices.DeleteFunc(rows, func(r *row) bool {
				if written[string(r.id)] {
					s.guesser.wrote(r, ops, stamp)
				}
				return written[string(r.id)]
			})
			return err
		})
		if err != nil {
			return rows, err
		}
	}
	return nil, nil
}

// fail answers every operation on rows with err.
func fail(rows []*row, replies []dedup.Reply, err error) {
	for _, r := range rows {
		for _, i := range r.ops {
			replies[i] = dedup.Reply{Err: fmt.Errorf("sqlstore: %w", sqldb.Explain(err))}
		}
	}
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
		reply, next := transition.Apply(r.record, ops[i])
		replies[i] = reply
		if reply.Applied {
			r.record = next
			changed = true
		}
	}
	return changed
}
