package sqltest

import (
	"context"
	"database/sql"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/inbox"
	"github.com/watermilldedup/watermill-dedup/dedup/sqlstore"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/internal/testenv/testdb"
)

// The inbox always has a transaction waiting, so the file's write lock is never
// free for long enough that a store which polls for it would find it so.
func TestStoreAndInboxShareOneSQLiteFile(t *testing.T) {
	const brief = 150 * time.Millisecond
	const wal = "_pragma=busy_timeout(5000)&_pragma=journal_mode(WAL)"
	for name, setUp := range map[string]struct {
		params   string
		conns    int
		twoPools bool
		messages int
		hold     time.Duration
	}{
		"default":              {"", 8, false, 48, brief},
		"no limit":             {"", 0, false, 48, brief},
		"one connection":       {"", 1, false, 48, brief},
		"WAL":                  {wal, 8, false, 48, brief},
		"WAL, immediate":       {wal + "&_txlock=immediate", 8, false, 48, brief},
		"WAL, two pools":       {wal, 8, true, 48, brief},
		"a fifth of the lease": {wal, 8, false, 12, shortLease / 5},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			d, db := testdb.Variant{Server: testdb.SQLite, Params: setUp.params, Conns: setUp.conns}.Create(t)
			storeDB := db
			if setUp.twoPools {
				storeDB = d.Open(t, setUp.conns)
			}
			var events testenv.Events
			store := newStore(t, storeDB, sqlstore.Config{Dialect: d.Dialect})
			guard := testenv.NewGuard(t, store, dedup.Config{Namespace: "n", Lease: shortLease, Observer: events.Observe})
			in := newInbox(t, db, inbox.Config{Dialect: d.Dialect})
			commit := in.Handler(func(msg *message.Message, tx *sql.Tx) error {
				time.Sleep(setUp.hold)
				return effect(tx, msg.UUID)
			})
			handle := guard.Middleware(func(msg *message.Message) ([]*message.Message, error) { return nil, commit(msg) })

			ctx, cancel := context.WithTimeout(t.Context(), 40*time.Second)
			defer cancel()
			var wg sync.WaitGroup
			for i := range setUp.messages {
				wg.Go(func() {
					for ctx.Err() == nil {
						if _, err := handle(message.NewMessageWithContext(ctx, fmt.Sprint(i), nil)); err == nil {
							return
						}
					}
				})
			}
			events.Await(t, 1, dedup.Handled)
			soon, cancelSoon := context.WithTimeout(ctx, shortLease)
			defer cancelSoon()
			_, err := in.Forget(soon, "", "another key")
			assert.NoError(t, err)
			assert.Less(t, events.Count(dedup.Handled), setUp.messages, "Forget waited for every transaction")
			wg.Wait()
			assert.Zero(t, events.Count(dedup.LeaseLost, dedup.Unrecorded), "lost leases")
			assert.Zero(t, events.Count(dedup.Failed, dedup.Unavailable), "redeliveries")
			assertEffects(t, db, setUp.messages)
		})
	}
}
