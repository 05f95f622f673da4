package sqldb

import (
	"database/sql"
	"errors"
)

// Ended reports whether err says that a transaction can run no more statements,
// through what its owner did in it before.
func Ended(err error) bool {
	return err != nil && (errors.Is(err, sql.ErrTxDone) || matches(err, []string{"25P02"}))
}
