package sqlstore

import (
	"context"
	"database/sql"
	"slices"

	"github.com/watermilldedup/watermill-dedup/internal/sqldb"
)

// MySQL assigns from left to right, so stamp comes last.
const replaceMySQL = ` ON DUPLICATE KEY UPDATE
 state = IF(stamp = VALUES(prior), VALUES(state), state),
 owner = IF(stamp = VALUES(prior), VALUES(owner), owner),
 expires_at = IF(stamp = VALUES(prior), VALUES(expires_at), expires_at),
 data = IF(stamp = VALUES(prior), VALUES(data), data),
 stamp = IF(stamp = VALUES(prior), VALUES(stamp), stamp)`

// writeOneMySQL writes one row with no transaction around it. The statement
// writes nothing in a session that would not commit it, as autocommit can be
// turned off at any time, on the server or by another user of the pool.
func (s *Store) writeOneMySQL(ctx context.Context, conn *sql.Conn, rows []*row, stamp int64) ([][]byte, error) {
	won, err := s.writeAllMySQL(ctx, conn, rows, func(insert *sqldb.Query, rows []*row) {
		insert.Add(" SELECT ").Row(0, columnsOf(rows, stamp)...).Add(" FROM DUAL WHERE @@autocommit")
	})
	if won == nil && err == nil {
		err = s.checkAutocommit(ctx, conn)
	}
	return won, err
}

func (s *Store) checkAutocommit(ctx context.Context, conn sqldb.Conn) error {
	var on bool
	err := s.table.Query("SELECT @@autocommit").Each(ctx, conn, func() {}, &on)
	if err == nil && !on {
		s.noAutocommit.Store(true)
	}
	return err
}

// writeAndReadBack writes in a transaction, whose locks keep the rows as they
// are in case it must read which of them are its own.
func (s *Store) writeAndReadBack(ctx context.Context, conn *sql.Conn, rows []*row, stamp int64) (won [][]byte, err error) {
	err = inTransaction(ctx, conn, func(tx *sql.Tx) error {
		won, err = s.writeAllMySQL(ctx, tx, rows, func(insert *sqldb.Query, rows []*row) { insert.Rows(columnsOf(rows, stamp)...) })
		if won != nil || err != nil {
			return err
		}
		var id []byte
		var writer int64
		return s.table.Select("id, stamp", s.table.Name, idsOf(rows)).Each(ctx, tx, func() {
			if writer == stamp {
				won = append(won, id)
			}
		}, &id, &writer)
	})
	return won, err
}

// writeAllMySQL returns the rows' IDs if it is sure to have written them all.
// MySQL's row count names no rows, and depends on clientFoundRows; but under
// either setting, only success counts one for each new row, or two for each old.
func (s *Store) writeAllMySQL(ctx context.Context, conn sqldb.Conn, rows []*row, addValues func(*sqldb.Query, []*row)) (won [][]byte, err error) {
	write := func(verb string, rows []*row, ending string) (int, error) {
		if len(rows) == 0 {
			return 0, nil
		}
		insert := s.table.Query(verb, " INTO ", s.table.Name, recordColumns)
		addValues(insert, rows)
		return insert.Add(ending).Exec(ctx, conn)
	}
	fresh := slices.DeleteFunc(slices.Clone(rows), func(r *row) bool { return r.stamp != 0 })
	inserted, err := write(s.table.InsertNew, fresh, "")
	if err != nil {
		return nil, err
	}
	old := slices.DeleteFunc(slices.Clone(rows), func(r *row) bool { return r.stamp == 0 })
	replaced, err := write("INSERT", old, replaceMySQL)
	if err != nil || inserted != len(fresh) || replaced != 2*len(old) {
		return nil, err
	}
	return idsOf(rows), nil
}

func inTransaction(ctx context.Context, conn *sql.Conn, run func(*sql.Tx) error) error {
	tx, err := conn.BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	defer tx.Rollback() //nolint:errcheck // Nothing is left to undo after a commit.
	if err := run(tx); err != nil {
		return err
	}
	return tx.Commit()
}
