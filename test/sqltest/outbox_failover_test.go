package sqltest

import (
	"bytes"
	"database/sql"
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"

	"github.com/watermilldedup/watermill-dedup/dedup/outbox"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/internal/testenv/testdb"
)

// An old primary that no longer replicates answers every read, and has no events.
// Here its connections differ from new ones only in that they refuse writes.
func TestOutboxIdleRelayLeavesAnOldPrimary(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, _ *sql.DB) {
		db := d.Open(t, 1)
		box := newOutbox(t, d, db, outbox.Config{Lease: time.Second})
		fill(t, db, 1, demote[d.Dialect])
		startRelay(t, box, &eventSink{})
		testenv.Await(t, 15*time.Second, "a connection to the new primary", func() error {
			_, err := db.Exec("DELETE FROM dedup_outbox")
			return err
		})
	}, testdb.Servers)
}

// MySQL's driver takes no context for the ROLLBACK that ends a read.
func TestOutboxHostThatVanishesAfterAReadStallsNoTopic(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, direct *sql.DB) {
		newOutbox(t, d, direct, outbox.Config{}).commit("topic", message.NewMessage("a", nil))
		d, vanish, old := behindEndpoint(t, d)
		defer old.Cut()
		box, sink := newOutbox(t, d, d.Open(t, 8), outbox.Config{}), &eventSink{}
		vanishOnce := sync.OnceFunc(vanish)
		old.LoseReply(func(request []byte) bool {
			if bytes.Contains(request, []byte("ROLLBACK")) {
				vanishOnce()
			}
			return false
		})
		startRelay(t, box, sink)
		assert.Eventually(t, func() bool { return len(sink.ids("topic")) > 0 }, 25*time.Second, 20*time.Millisecond)
	}, map[string]testdb.Variant{"MariaDB": testdb.Plain["MariaDB"]})
}

func TestOutboxSoonGivesUpTheConnectionsToAHostThatVanished(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, direct *sql.DB) {
		writer := newOutbox(t, d, direct, outbox.Config{})
		d, vanish, old := behindEndpoint(t, d)
		defer old.Cut()
		db := d.Open(t, 8)
		box, sink := newOutbox(t, d, db, outbox.Config{}), &eventSink{}
		fill(t, db, 2, "SELECT 1")
		vanish()
		writer.commit("topic", message.NewMessage("a", nil))
		startRelay(t, box, sink)
		assert.Eventually(t, func() bool { return len(sink.ids("topic")) > 0 }, 25*time.Second, 20*time.Millisecond)
	}, testdb.Servers)
}
