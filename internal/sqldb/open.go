package sqldb

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"log/slog"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/watermilldedup/watermill-dedup/internal/usercode"
)

const (
	purgeBatch   = "1000"
	purgeTimeout = 30 * time.Second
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

// Close stops the purge.
func (h *Handle) Close() {
	h.stop()
	<-h.stopped
	if h.writers != nil {
		h.closing.Do(func() { writerQueues.Leave(h.file) })
	}
}

// purge deletes a batch at a time, and rests as long as each took, so that a
// backlog never has the database to itself. Replicas drift apart by chance.
func (h *Handle) purge(ctx context.Context, interval time.Duration, log *slog.Logger) {
	defer close(h.stopped)
	if interval < 0 {
		return
	}
	for pause := rand.N(interval); ; {
		select {
		case <-ctx.Done():
			return
		case <-time.After(pause):
		}
		start := time.Now()
		deleted, err := h.purgeBatch(ctx)
		if err != nil && ctx.Err() == nil {
			log.Warn("dedup: cannot purge expired rows", "table", h.Name, "error", err)
		}
		pause = interval/2 + rand.N(interval)
		if deleted > 0 {
			pause = time.Since(start)
		}
	}
}

func (h *Handle) purgeBatch(ctx context.Context) (deleted int, err error) {
	ctx, cancel := context.WithTimeout(ctx, purgeTimeout)
	defer cancel()
	err = Retry(ctx, func() error {
		var id []byte
		var ids [][]byte
		expired := h.Query("SELECT id FROM ", h.Name, " WHERE expires_at <= ", h.Now, " ORDER BY expires_at LIMIT ", purgeBatch)
		err := h.Read(ctx, expired, func() { ids = append(ids, id) }, &id)
		if err == nil && len(ids) > 0 {
			deleted, err = h.Write(ctx, h.DeleteExpired(ids))
		}
		return err
	})
	return deleted, err
}

// DeleteExpired returns a statement that deletes those of ids that are still
// expired when it reaches them.
func (h *Handle) DeleteExpired(ids [][]byte) *Query {
	// "+ 0" keeps the planner on the primary key, off the expiry index.
	return h.Query("DELETE FROM ", h.Name).WhereID(ids).Add(" AND expires_at + 0 <= ", h.Now)
}
