package sqldb

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"log/slog"
	"sync"
	"time"

	"github.com/watermilldedup/watermill-dedup/internal/usercode"
)

// Options is what sqlstore's and inbox's configs have in common.
type Options struct {
	Dialect       string
	Names         Names
	NoCreate      bool
	PurgeInterval time.Duration
	Logger        *slog.Logger
}

// Handle is an open table, whose expired rows are purged until Close.
type Handle struct {
	*Dialect
	DB *sql.DB
	// Name is the table's name with its schema, ready to stand in a statement.
	Name string

	stop    context.CancelFunc
	stopped chan struct{}
	closing sync.Once

	prepared []*sql.Stmt

	writers *writerQueue // It is nil unless the database has one writer.
	file    sqliteFile
}

// Open makes sure of the table and starts its purge. ctx covers only the set-up.
func (t Table) Open(ctx context.Context, db *sql.DB, options Options) (*Handle, error) {
	dialect, err := DialectOf(options.Dialect)
	if err != nil {
		return nil, err
	}
	if db == nil {
		return nil, errors.New("the database is nil")
	}
	if err := options.Names.Validate(dialect); err != nil {
		return nil, err
	}
	name, err := t.ensure(ctx, db, dialect, options.Names, !options.NoCreate)
	if err != nil {
		return nil, Explain(err)
	}
	if !t.Expires {
		options.PurgeInterval = -1
	}
	h := &Handle{Dialect: dialect, DB: db, Name: name, stopped: make(chan struct{})}
	if dialect.Writers == 1 {
		h.joinWriters(ctx)
	}
	ctx, h.stop = context.WithCancel(context.WithoutCancel(ctx))
	go h.purge(ctx, cmp.Or(options.PurgeInterval, time.Minute), usercode.Logger(options.Logger))
	return h, nil
}

// FairShare returns how many connections one job may take at once, if it wants most.
// It leaves half of the pool to others, but is at least one. The limit can change at any time.
func (h *Handle) FairShare(most int) int {
	limit := h.DB.Stats().MaxOpenConnections
	if limit == 0 {
		return most
	}
	return max(min(most, limit/2), 1)
}

// Close stops the purge, and frees what [Handle.Prepare] made.
func (h *Handle) Close() {
	h.stop()
	<-h.stopped
	for _, statement := range h.prepared {
		_ = statement.Close()
	}
	if h.writers != nil {
		h.closing.Do(func() { writerQueues.Leave(h.file) })
	}
}
