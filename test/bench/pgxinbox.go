package main

import (
	"context"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/pgxinbox"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/internal/testenv/testdb"
)

// insertOrderPgx uses no context, on either side, as pgx is fastest without one.
func insertOrderPgx(msg *message.Message, tx pgx.Tx) error {
	_, err := tx.Exec(ctx, "INSERT INTO orders VALUES ($1, 100)", msg.UUID)
	return err
}

func insertOrdersPgx(ctx context.Context, messages []*message.Message, tx pgx.Tx) error {
	ids := make([]string, len(messages))
	for i, msg := range messages {
		ids[i] = msg.UUID
	}
	_, err := tx.Exec(ctx, "INSERT INTO orders SELECT unnest($1::text[]), 100", ids)
	return err
}

// handWrittenPgx relies on pgx's default, which prepares each statement once.
func handWrittenPgx(pool *pgxpool.Pool) message.HandlerFunc {
	return func(msg *message.Message) ([]*message.Message, error) {
		tx := must(pool.Begin(ctx))
		marked := must(tx.Exec(ctx, "INSERT INTO recipe VALUES ($1, '', $2, NULL) ON CONFLICT DO NOTHING", prefix+msg.UUID, expiry(retention)))
		if marked.RowsAffected() == 1 {
			check(insertOrderPgx(msg, tx))
		}
		return nil, tx.Commit(ctx)
	}
}

func (b *bench) pgxInbox(batch bool, callers int, floor float64) {
	work := "pgxinbox, PostgreSQL, " + callersName(callers)
	if batch {
		work = "batch " + work
	}
	defer b.closely(floor)()
	b.compare(work, func(scope *testenv.Scope) (func() result, []side) {
		d, sizes := newDatabase(scope, testdb.Postgres())
		db := d.Open(scope, 1)
		createRecipeTable(scope, d, db)
		testdb.Exec(scope, db, createOrders)
		var ours, theirs []func() result
		for _, size := range sizes {
			pool := d.PgxPool(scope, size)
			in := must(pgxinbox.New(ctx, pool, pgxinbox.Config{Namespace: "billing"})).With(dedup.MiddlewareConfig{Scope: "orders"})
			scope.Cleanup(func() { check(in.Close()) })
			h := in.Handler(insertOrderPgx)
			if batch {
				h = in.BatchHandler(insertOrdersPgx)
			}
			ours = append(ours, b.handle(callers, 0, adapt(h)))
			theirs = append(theirs, b.handle(callers, 0, handWrittenPgx(pool)))
		}
		return fastest(ours), []side{baseline("a hand-written pgx transaction each", floor, theirs...)}
	})
}
