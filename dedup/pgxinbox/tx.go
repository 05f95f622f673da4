package pgxinbox

import (
	"context"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/watermilldedup/watermill-dedup/internal/sqldb"
)

// keptTx is the key, in a connection's custom data, of its reusable pgx.Tx.
const keptTx = "watermill-dedup/pgxinbox.tx"

// userTx is the pgx.Tx that a handler gets.
//
// pgx makes a Tx only by sending BEGIN in a round trip of its own, and we send it
// together with the marker. But a Tx is no more than its connection and a note of
// whether it has ended. So each connection keeps its first Tx, which is never told
// of an end, and a userTx lends it out for the length of one transaction.
type userTx struct {
	pgx.Tx // It is the connection's Tx at first, and then ended.
	conn   *pgx.Conn
	ended  pgx.Tx
	// escaped is whether the handler has something that refers to the connection's
	// Tx. That must then really end, and the connection gets a new one.
	escaped bool
}

// start begins the transaction, runs first in it, and returns first's row count.
func (t *userTx) start(ctx context.Context, begin string, first *sqldb.Query) (count int, err error) {
	var batch pgx.Batch
	data := t.conn.PgConn().CustomData()
	if kept, ok := data[keptTx].(pgx.Tx); ok {
		t.Tx = kept
		batch.Queue(begin)
	} else {
		t.Tx, err = t.conn.BeginTx(ctx, pgx.TxOptions{BeginQuery: begin})
		if err != nil {
			t.Tx = t.ended
			return 0, err
		}
		data[keptTx] = t.Tx
	}
	text, args := first.SQL()
	batch.Queue(text, args...).Exec(func(tag pgconn.CommandTag) error {
		count = int(tag.RowsAffected())
		return nil
	})
	err = t.conn.SendBatch(ctx, &batch).Close()
	return count, err
}

func (t *userTx) hasEnded() bool { return t.Tx == t.ended }

func (t *userTx) Conn() *pgx.Conn { return t.conn }

func (t *userTx) Begin(ctx context.Context) (pgx.Tx, error) {
	t.escaped = true
	return t.Tx.Begin(ctx)
}

func (t *userTx) LargeObjects() pgx.LargeObjects {
	t.escaped = true
	return t.Tx.LargeObjects()
}

func (t *userTx) Commit(ctx context.Context) error { return t.end(ctx, "COMMIT", t.Tx.Commit) }

func (t *userTx) Rollback(ctx context.Context) error { return t.end(ctx, "ROLLBACK", t.Tx.Rollback) }

// end ends the transaction with verb or, if the connection's Tx must end too, with endForGood.
func (t *userTx) end(ctx context.Context, verb string, endForGood func(context.Context) error) error {
	if t.hasEnded() {
		return pgx.ErrTxClosed
	}
	t.Tx = t.ended
	if t.escaped {
		delete(t.conn.PgConn().CustomData(), keptTx)
		return endForGood(ctx)
	}
	tag, err := t.conn.Exec(ctx, verb)
	if err == nil && tag.String() != verb {
		return pgx.ErrTxCommitRollback
	}
	return err
}
