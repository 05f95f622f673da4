package inbox

import (
	"context"
	"database/sql"

	"github.com/watermilldedup/watermill-dedup/internal/inboxcore"
	"github.com/watermilldedup/watermill-dedup/internal/sqldb"
)

// driver is the [inboxcore.Driver] for database/sql.
type driver struct{ isolation sql.IsolationLevel }

func (d driver) Begin(ctx context.Context, table *sqldb.Handle, first *sqldb.Query) (inboxcore.Own[*sql.Tx], int, error) {
	tx, err := table.Start(ctx, &sql.TxOptions{Isolation: d.isolation})
	if err != nil {
		return nil, 0, err
	}
	count, err := first.Exec(ctx, tx)
	if err != nil {
		tx.End(err)
		return nil, 0, err
	}
	return ownTx{tx}, count, nil
}

func (driver) Session(tx *sql.Tx) sqldb.Session { return sqldb.Std(tx) }

func (driver) Rollback(_ context.Context, tx *sql.Tx) { _ = tx.Rollback() }

type ownTx struct{ *sqldb.Tx }

func (t ownTx) User() *sql.Tx { return t.Tx.Tx }
