// Package sqlpgx adapts pgx to package sqldb. Only packages whose API takes pgx's
// types may import it, so that other programs compile no pgx.
package sqlpgx

import (
	"context"
	"database/sql"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"

	"github.com/watermilldedup/watermill-dedup/internal/sqldb"
)

var errNilPool = errors.New("the pool is nil")

// DB returns a view of pool for work in which no user's transaction takes part.
// It keeps no idle connection, and closing it leaves pool open.
func DB(pool *pgxpool.Pool) (*sql.DB, error) {
	if pool == nil {
		return nil, errNilPool
	}
	return stdlib.OpenDBFromPool(pool), nil
}

// PoolLike returns a new pool with pool's settings and hooks. It opens up to size
// connections as they are needed, and soon closes those that are idle.
func PoolLike(ctx context.Context, pool *pgxpool.Pool, size int32) (*pgxpool.Pool, error) {
	if pool == nil {
		return nil, errNilPool
	}
	config := pool.Config()
	config.MaxConns, config.MinConns, config.MinIdleConns = size, 0, 0
	config.MaxConnIdleTime = min(config.MaxConnIdleTime, time.Minute)
	return pgxpool.NewWithConfig(ctx, config)
}

// Session returns tx as a [sqldb.Session].
func Session(tx pgx.Tx) sqldb.Session { return session{tx} }

type session struct{ tx pgx.Tx }

func (s session) Exec(ctx context.Context, q *sqldb.Query) (int, error) {
	text, args := q.SQL()
	tag, err := s.tx.Exec(ctx, text, args...)
	return int(tag.RowsAffected()), Translate(err)
}

func (s session) Each(ctx context.Context, q *sqldb.Query, visit func(), dest ...any) error {
	text, args := q.SQL()
	rows, err := s.tx.Query(ctx, text, args...)
	if err != nil {
		return Translate(err)
	}
	_, err = pgx.ForEachRow(rows, dest, func() error {
		visit()
		return nil
	})
	return err
}

// Translate gives an ended transaction the error by which [sqldb.Ended] knows it.
func Translate(err error) error {
	if errors.Is(err, pgx.ErrTxClosed) {
		return errors.Join(err, sql.ErrTxDone)
	}
	return err
}
