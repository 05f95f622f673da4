package sqltest

import (
	"database/sql"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"

	"github.com/watermilldedup/watermill-dedup/dedup/inbox"
	"github.com/watermilldedup/watermill-dedup/dedup/pgxinbox"
	"github.com/watermilldedup/watermill-dedup/dedup/sqlstore"
	"github.com/watermilldedup/watermill-dedup/internal/testenv/testdb"
)

func TestHandlerThatRollsBackIsToldWhy(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, db *sql.DB) {
		handle := newInbox(t, db, inbox.Config{Dialect: d.Dialect}).Handler(func(_ *message.Message, tx *sql.Tx) error { return tx.Rollback() })
		assert.ErrorContains(t, handle(message.NewMessage("a", nil)), "leave Commit and Rollback")
		if d.Dialect == sqlstore.Postgres {
			handle = newPgxInbox(t, d.PgxPool(t, 1), pgxinbox.Config{}).Handler(func(msg *message.Message, tx pgx.Tx) error { return tx.Rollback(msg.Context()) })
			assert.ErrorContains(t, handle(message.NewMessage("a", nil)), "leave Commit and Rollback")
		}
	}, testdb.Plain)
}

func TestMissingVersionRowIsNamed(t *testing.T) {
	t.Parallel()
	d, db := testdb.Plain["SQLite"].Create(t)
	newInbox(t, db, inbox.Config{Dialect: d.Dialect})
	testdb.Exec(t, db, "DELETE FROM dedup_schema")
	_, err := inbox.New(t.Context(), db, inbox.Config{Namespace: "n", Dialect: d.Dialect, NoCreate: true})
	assert.ErrorContains(t, err, "dedup_schema has no row")
}
