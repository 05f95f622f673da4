package main

import (
	"context"
	"database/sql"
	"fmt"
	"strings"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/inbox"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/internal/testenv/testdb"
)

const (
	createOrders = "CREATE TABLE orders (id VARCHAR(36), total INT)"
	insertOrder  = "INSERT INTO orders VALUES (?, 100)"
)

func openInbox(scope *testenv.Scope, s statements, config inbox.Config) *inbox.Inbox {
	config.Namespace, config.Dialect = "billing", s.dialect
	in := must(inbox.New(ctx, s.db, config))
	scope.Cleanup(func() { check(in.Close()) })
	return in.With(dedup.MiddlewareConfig{Scope: "orders"})
}

func adapt(h message.NoPublishHandlerFunc) message.HandlerFunc {
	return func(msg *message.Message) ([]*message.Message, error) { return nil, h(msg) }
}

// insertOrders is what a batch is for: one statement for all its rows. The IDs
// are the benchmark's own.
func insertOrders(ctx context.Context, messages []*message.Message, tx *sql.Tx) error {
	rows := make([]string, len(messages))
	for i, msg := range messages {
		rows[i] = "('" + msg.UUID + "', 100)"
	}
	_, err := tx.ExecContext(ctx, "INSERT INTO orders VALUES "+strings.Join(rows, ","))
	return err
}

func handWritten(s statements) message.HandlerFunc {
	mark, insert := s.prepare("INSERT INTO recipe VALUES (?, '', ?, NULL) ON CONFLICT DO NOTHING"), s.prepare(insertOrder)
	return func(msg *message.Message) ([]*message.Message, error) {
		tx := must(s.db.Begin())
		if changedOne(tx.Stmt(mark).Exec(prefix+msg.UUID, expiry(retention))) {
			must(tx.Stmt(insert).Exec(msg.UUID))
		}
		return nil, tx.Commit()
	}
}

// closely gives a row that has a floor more rounds, until undo. Commits wait for the
// disk, and three rounds leave more doubt than these rows have to spare.
func (b *bench) closely(floor float64) (undo func()) {
	rounds := b.rounds
	if floor > 0 {
		b.rounds *= 3
	}
	return func() { b.rounds = rounds }
}

func (b *bench) inbox() {
	measure := func(name string, batch bool, callers, duplicates int, floor float64) {
		work := fmt.Sprintf("%s, %s, %s", map[bool]string{false: "inbox", true: "batch inbox"}[batch], name, callersName(callers))
		if duplicates > 0 {
			work += fmt.Sprintf(", %d%% duplicates", duplicates)
		}
		defer b.closely(floor)()
		b.compare(work, func(scope *testenv.Scope) (func() result, []side) {
			d, pools := newDatabase(scope, testdb.Plain[name].Server())
			var ours, theirs []func() result
			for i, pool := range pools {
				s := statements{d.Open(scope, pool), d.Dialect}
				if i == 0 {
					createRecipeTable(scope, d, s.db)
					testdb.Exec(scope, s.db, createOrders)
				}
				in, insert := openInbox(scope, s, inbox.Config{}), s.prepare(insertOrder)
				h := in.Handler(func(msg *message.Message, tx *sql.Tx) error {
					_, err := tx.Stmt(insert).Exec(msg.UUID)
					return err
				})
				if batch {
					h = in.BatchHandler(insertOrders)
				}
				ours, theirs = append(ours, b.handle(callers, duplicates, adapt(h))), append(theirs, b.handle(callers, duplicates, handWritten(s)))
			}
			return fastest(ours), []side{baseline("a hand-written transaction each", floor, theirs...)}
		})
	}
	for _, name := range []string{"PostgreSQL", "MariaDB"} {
		measure(name, true, 256, 0, 5)
		measure(name, true, 256, 50, 0)
		measure(name, false, 256, 0, 0.9)
		measure(name, false, 1, 0, 0.9)
		measure(name, false, 16, 50, 0)
	}
	for _, name := range []string{"MySQL", "SQLite"} {
		measure(name, true, 256, 0, 0)
		measure(name, false, 256, 0, 0)
	}
	b.pgxInbox(false, 1, 1)
	b.pgxInbox(false, 256, 1)
	b.pgxInbox(true, 256, 10)
}
