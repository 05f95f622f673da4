package outbox

import (
	"database/sql"
	"slices"

	wsql "github.com/ThreeDotsLabs/watermill-sql/v4/pkg/sql"
)

// mysqlSchema is watermill-sql's queue schema. Its default schema for MySQL
// remembers the last offset that it relayed, and so loses an event that took a
// lower one but was written later.
type mysqlSchema struct{ wsql.MySQLQueueSchema }

// SubscribeIsolationLevel avoids gap locks, which would block new events while
// the relay waits for the broker.
func (mysqlSchema) SubscribeIsolationLevel() sql.IsolationLevel { return sql.LevelReadCommitted }

// mysqlAcks deletes only the events that were relayed. When a batch is cut
// short, the adapter that it wraps would delete the rest of the batch too.
type mysqlAcks struct{ wsql.MySQLQueueOffsetsAdapter }

func (a mysqlAcks) AckMessageQuery(params wsql.AckMessageQueryParams) (wsql.Query, error) {
	params.Rows = slices.DeleteFunc(slices.Clone(params.Rows), func(row wsql.Row) bool { return row.Offset > params.LastRow.Offset })
	return a.MySQLQueueOffsetsAdapter.AckMessageQuery(params)
}
