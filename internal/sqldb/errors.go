package sqldb

import (
	"database/sql"
	"errors"
	"fmt"
)

// Ended reports whether err says that a transaction can run no more statements,
// through what its owner did in it before.
func Ended(err error) bool {
	return err != nil && (errors.Is(err, sql.ErrTxDone) || matches(err, []string{"25P02"}))
}

// Duplicate reports whether err is PostgreSQL's for a key that exists.
func Duplicate(err error) bool { return err != nil && matches(err, []string{"23505"}) }

// unprepared reports whether err is MySQL's for a statement that did not run, because the
// server has too many prepared ones, or has lost this one. The transaction goes on.
func unprepared(err error) bool {
	return err != nil && matches(err, nil, "Error 1461 (", "Error 1615 (", "Error 1243 (")
}

// NoSavepoint reports whether err is MySQL's for a savepoint whose transaction has ended.
func NoSavepoint(err error) bool { return err != nil && matches(err, nil, "Error 1305 (") }

// Explain adds the cure to an error whose own text would not lead to it.
func Explain(err error) error {
	if err != nil && matches(err, []string{"42P05", "26000"}) {
		return fmt.Errorf("%w; behind a pooler that keeps no prepared statements, add default_query_exec_mode=exec to pgx's connection string", err)
	}
	return err
}
