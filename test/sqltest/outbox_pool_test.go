package sqltest

import (
	"database/sql"
	"strings"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/dedup/outbox"
	"github.com/watermilldedup/watermill-dedup/dedup/pgxoutbox"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/internal/testenv/testdb"
)

func TestOutboxOnPgxRelaysWhileHandlersFillThePool(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, db *sql.DB) {
		pool, sink := d.PgxPool(t, 1), &eventSink{}
		box, err := pgxoutbox.New(t.Context(), pool, pgxoutbox.Config{})
		require.NoError(t, err)
		t.Cleanup(func() { assert.NoError(t, box.Close()) })
		taken, err := pool.Acquire(t.Context())
		require.NoError(t, err)
		defer taken.Release()

		newOutbox(t, d, db, outbox.Config{}).commit("topic", message.NewMessage("a", nil))
		startRelay(t, box, sink)
		sink.await(t, "topic", 1)
		_, _, err = box.Backlog(t.Context())
		assert.NoError(t, err)
	}, postgresOnly)
}

func TestOutboxSaysThatItsPoolIsFull(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, _ *sql.DB) {
		box, sink := newOutbox(t, d, d.Open(t, 1), outbox.Config{}), &eventSink{}
		open := box.begin("topic", message.NewMessage("a", nil))
		startRelay(t, box, sink)
		testenv.AwaitCount(t, "the warning", 1, func() int { return strings.Count(box.log.String(), "no free connection") })
		require.NoError(t, open.Commit())
		sink.await(t, "topic", 1)
	}, postgresOnly)
}
