package sqltest

import (
	"database/sql"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/dedup/inbox"
	"github.com/watermilldedup/watermill-dedup/dedup/sqlstore"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/internal/testenv/testdb"
)

const farFuture = 1 << 50

// insertMarkers inserts count markers, of which the nth expires at expiry(n).
func insertMarkers(t *testing.T, d testdb.Database, db *sql.DB, count int, expiry func(n int) int64) {
	row := "('%d', 1, %d, '')"
	if d.Dialect == sqlstore.SQLite {
		row = "(CAST('%d' AS BLOB), 1, %d, x'')"
	}
	rows := make([]string, count)
	for n := range rows {
		rows[n] = fmt.Sprintf(row, n, expiry(n))
	}
	testdb.Exec(t, db, "INSERT INTO dedup_inbox VALUES "+strings.Join(rows, ","))
}

func awaitMarkers(t *testing.T, db *sql.DB, count int) {
	testenv.Await(t, time.Minute, "the purge", func() error {
		var left int
		if err := db.QueryRow("SELECT count(*) FROM dedup_inbox").Scan(&left); err != nil {
			return err // SQLite refuses readers during a commit.
		}
		if left != count {
			return fmt.Errorf("%d markers are left", left)
		}
		return nil
	})
}

// More rows share each expiry than one step deletes, and they expired so fast that
// the purge widens.
func TestPurgeClearsADenseBacklog(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, db *sql.DB) {
		newInbox(t, db, inbox.Config{Dialect: d.Dialect, PurgeInterval: -1})
		insertMarkers(t, d, db, 10_000, func(n int) int64 {
			if n%10 == 0 {
				return farFuture
			}
			return int64(n % 3)
		})
		var log testenv.Log
		newInbox(t, db, inbox.Config{Dialect: d.Dialect, PurgeInterval: 50 * time.Millisecond, Logger: log.Logger()})
		awaitMarkers(t, db, 1000)
		assert.Equal(t, 1000, testdb.Count(t, db, fmt.Sprint("SELECT count(*) FROM dedup_inbox WHERE expires_at = ", farFuture)))
		assert.Empty(t, log.String())
	}, testdb.Plain)
}

// The purge picks a row, and then waits for a transaction that gives it a new life.
func TestPurgeSparesARowThatIsWrittenMeanwhile(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, db *sql.DB) {
		newInbox(t, db, inbox.Config{Dialect: d.Dialect, PurgeInterval: -1})
		insertMarkers(t, d, db, 100, func(int) int64 { return 1 })
		tx := begin(t, db)
		_, err := tx.Exec(fmt.Sprint("UPDATE dedup_inbox SET expires_at = ", farFuture, " WHERE id = '7'"))
		require.NoError(t, err)

		newInbox(t, db, inbox.Config{Dialect: d.Dialect, PurgeInterval: 10 * time.Millisecond})
		deleting := "SELECT count(*) FROM information_schema.processlist WHERE db = DATABASE() AND info LIKE 'DELETE%'"
		if d.Dialect == sqlstore.Postgres {
			deleting = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
		}
		testenv.AwaitCount(t, "waiting purges", 1, func() int { return testdb.Count(t, db, deleting) })
		require.NoError(t, tx.Commit())
		awaitMarkers(t, db, 1)
		assert.Equal(t, 1, testdb.Count(t, db, "SELECT count(*) FROM dedup_inbox WHERE id = '7'"))
	}, onPostgres, mySQLs)
}
