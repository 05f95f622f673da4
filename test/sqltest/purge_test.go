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

// renewMarker starts a transaction that gives one of a hundred expired markers a new
// life, and then a purge.
func renewMarker(t *testing.T, d testdb.Database, db *sql.DB) *sql.Tx {
	newInbox(t, db, inbox.Config{Dialect: d.Dialect, PurgeInterval: -1})
	insertMarkers(t, d, db, 100, func(int) int64 { return 1 })
	tx := begin(t, db)
	_, err := tx.Exec(fmt.Sprint("UPDATE dedup_inbox SET expires_at = ", farFuture, " WHERE id = '7'"))
	require.NoError(t, err)
	newInbox(t, db, inbox.Config{Dialect: d.Dialect, PurgeInterval: 10 * time.Millisecond})
	return tx
}

// The purge picks a row, and then waits for a transaction that gives it a new life.
func TestPurgeSparesARowThatIsWrittenMeanwhile(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, db *sql.DB) {
		tx := renewMarker(t, d, db)
		const deleting = "SELECT count(*) FROM information_schema.processlist WHERE db = DATABASE() AND info LIKE 'DELETE%'"
		testenv.AwaitCount(t, "waiting purges", 1, func() int { return testdb.Count(t, db, deleting) })
		require.NoError(t, tx.Commit())
		awaitMarkers(t, db, 1)
		assert.Equal(t, 1, testdb.Count(t, db, "SELECT count(*) FROM dedup_inbox WHERE id = '7'"))
	}, mySQLs)
}

// PostgreSQL's purge locks rows in another order than batches do, so it would deadlock
// with them if it ever waited.
func TestPurgePassesOverARowThatIsBeingWritten(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, db *sql.DB) {
		tx := renewMarker(t, d, db)
		awaitMarkers(t, db, 1)
		require.NoError(t, tx.Commit())
		testdb.Exec(t, db, "INSERT INTO dedup_inbox VALUES ('for the next purge', 1, 1, '')")
		awaitMarkers(t, db, 1)
		assert.Equal(t, 1, testdb.Count(t, db, "SELECT count(*) FROM dedup_inbox WHERE id = '7'"))
	}, onPostgres, testdb.Pooled)
}

// Rows of different partitions share addresses. If a step took a younger row for its
// address, the next would start from there, and leave the backlog behind.
func TestPurgeOfAPartitionedTableTakesOnlyTheOldestRows(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, db *sql.DB) {
		testdb.Exec(t, db,
			"CREATE TABLE dedup_inbox (id BYTEA PRIMARY KEY, stamp BIGINT, expires_at BIGINT, data BYTEA) PARTITION BY HASH (id)",
			"CREATE TABLE half0 PARTITION OF dedup_inbox FOR VALUES WITH (MODULUS 2, REMAINDER 0)",
			"CREATE TABLE half1 PARTITION OF dedup_inbox FOR VALUES WITH (MODULUS 2, REMAINDER 1)",
			"CREATE TABLE purged (step BIGINT, expires_at BIGINT)",
			"CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO purged VALUES (txid_current(), old.expires_at); RETURN NULL; END'",
			"CREATE TRIGGER note AFTER DELETE ON dedup_inbox FOR EACH ROW EXECUTE FUNCTION note()")
		insertMarkers(t, d, db, 4000, func(n int) int64 {
			if n%10 == 0 {
				return farFuture
			}
			return int64(n * 7919 % 4000)
		})
		newInbox(t, db, inbox.Config{Dialect: d.Dialect, PurgeInterval: 10 * time.Millisecond})
		testenv.AwaitCount(t, "purged markers", 3600, func() int {
			return testdb.Count(t, db, "SELECT count(*) FROM purged WHERE expires_at < 4000")
		})
		assert.Equal(t, 400, testdb.Count(t, db, "SELECT count(*) FROM dedup_inbox"), "live markers")
		const overtaken = "SELECT count(*) FROM (SELECT step < lag(step) OVER (ORDER BY expires_at) early FROM purged) steps WHERE early"
		assert.Zero(t, testdb.Count(t, db, overtaken), "markers that went before older ones")
	}, onPostgres)
}

// The backlog is so dense that the purge takes all the connections that it may.
func TestPurgeLeavesRoomInASmallPool(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, db *sql.DB) {
		small := d.Open(t, 3)
		newInbox(t, db, inbox.Config{Dialect: d.Dialect, PurgeInterval: -1})
		insertMarkers(t, d, db, 10_000, func(int) int64 { return 1 })
		in, err := inbox.New(t.Context(), small, inbox.Config{Namespace: "n", Dialect: d.Dialect, PurgeInterval: 10 * time.Millisecond})
		require.NoError(t, err)
		defer in.Close()
		awaitMarkers(t, db, 0)
		assert.Less(t, small.Stats().OpenConnections, 3)
	}, map[string]testdb.Variant{"MariaDB": testdb.Plain["MariaDB"]})
}
