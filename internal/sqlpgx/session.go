// Package sqlpgx adapts pgx to package sqldb. Only packages whose API takes pgx's
// types may import it, so that other programs compile no pgx.
package sqlpgx

import (
	"context"
	"database/sql"
	"errors"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"

	"github.com/watermilldedup/watermill-dedup/internal/sqldb"
)

// DB returns a view of pool for work in which no user's transaction takes part.
// It keeps no idle connection, and closing it leaves pool open.
func DB(pool *pgxpool.Pool) (*sql.DB, error) {
	if pool == nil {
		return nil, errors.New("the pool is nil")
	}
	return stdlib.OpenDBFromPool(pool), nil
}

// Session returns tx as a [sqldb.Session].
func Session(tx pgx.Tx) sqldb.Session { return session{tx} }

type session struct{ tx pgx.Tx }

func (s session) Exec(ctx context.Context, q *sqldb.Query) (int, error) {
	text, args := q.SQL()
	tag, err := s.tx.Exec(ctx, text, args...)
	return int(tag.RowsAffected()), translate(err)
}

func (s session) Each(ctx context.Context, q *sqldb.Query, visit func(), dest ...any) error {
	text, args := q.SQL()
	rows, err := s.tx.Query(ctx, text, args...)
	if err != nil {
		return translate(err)
	}
	_, err = pgx.ForEachRow(rows, dest, func() error {
		visit()
		return nil
	})
	return err
}

// translate gives an ended transaction the error by which [sqldb.Ended] knows it.
func translate(err error) error {
	if errors.Is(err, pgx.ErrTxClosed) {
		return errors.Join(err, sql.ErrTxDone)
	}
	return err
}
