package outbox

import (
	"testing"

	wsql "github.com/ThreeDotsLabs/watermill-sql/v4/pkg/sql"
	"github.com/stretchr/testify/require"
)

// The whole path is tested by TestInboxIsExactlyOnce in test/faults.
func TestBatchCutShortKeepsItsRest(t *testing.T) {
	rows := []wsql.Row{{Offset: 1}, {Offset: 2}, {Offset: 3}}
	query, err := mysqlAcks{}.AckMessageQuery(wsql.AckMessageQueryParams{Rows: rows, LastRow: rows[1]})
	require.NoError(t, err)
	require.Equal(t, []any{int64(1), int64(2)}, query.Args)
}
