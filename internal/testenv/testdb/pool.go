package testdb

import (
	"context"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

// PgxPool returns a pgx pool of conns connections that is closed when t ends.
func (d Database) PgxPool(t testenv.TB, conns int) *pgxpool.Pool {
	config, err := pgxpool.ParseConfig(d.DSN())
	must(t, err)
	config.MaxConns = int32(conns)
	pool, err := pgxpool.NewWithConfig(context.Background(), config)
	must(t, err)
	t.Cleanup(pool.Close)
	return pool
}
