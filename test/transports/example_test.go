package transports

import (
	"context"
	"database/sql"

	wsql "github.com/ThreeDotsLabs/watermill-sql/v4/pkg/sql"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/watermilldedup/watermill-dedup/dedup/inbox"
)

// This file has the lines that docs/transports.md shows. TestScenarios runs them.

func exactlyOnce(in *inbox.Inbox, charge func(*message.Message, *sql.Tx) error) message.NoPublishHandlerFunc {
	return in.HandlerTx(txOf, charge)
}

func txOf(ctx context.Context) *sql.Tx {
	tx, _ := wsql.TxFromContext(ctx)
	if std, ok := tx.(*wsql.StdSQLTx); ok {
		return std.Tx
	}
	return nil
}
