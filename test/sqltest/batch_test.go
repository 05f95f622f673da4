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
	"github.com/watermilldedup/watermill-dedup/internal/testenv/testdb"
)

func TestHangingMessageFailsAloneInABatch(t *testing.T) {
	for name, limits := range map[string]struct{ inbox, message time.Duration }{
		"the inbox's Timeout":     {2 * time.Second, time.Hour},
		"the messages' deadlines": {time.Hour, 6 * time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			testdb.Each(t, func(t *testing.T, d testdb.Database, db *sql.DB) {
				var sharedWith int
				in := newInbox(t, db, inbox.Config{Dialect: d.Dialect, Timeout: limits.inbox})
				handle := in.BatchHandler(func(ctx context.Context, all []*message.Message, tx *sql.Tx) error {
					for _, msg := range all {
						if msg.UUID == "hangs" {
							sharedWith = max(sharedWith, len(all)-1)
							<-ctx.Done()
							return ctx.Err()
						}
						if err := effect(tx, msg.UUID); err != nil {
							return err
						}
					}
					if len(all) == 1 && all[0].UUID[0] == 'f' {
						time.Sleep(300 * time.Millisecond) // The rest gather meanwhile.
					}
					return nil
				})
				ctx, cancel := context.WithTimeout(t.Context(), limits.message)
				defer cancel()
				var wg sync.WaitGroup
				send := func(id string) {
					wg.Go(func() {
						err := handle(message.NewMessageWithContext(ctx, id, nil))
						if id == "hangs" {
							assert.Equal(t, dedup.VerdictRetry, dedup.VerdictOf(err).Kind, err)
						} else {
							assert.NoError(t, err, id)
						}
					})
				}
				for i := range 2 {
					send(fmt.Sprint("first", i))
					time.Sleep(50 * time.Millisecond)
				}
				send("hangs")
				for i := range 20 {
					send(fmt.Sprint(i))
				}
				wg.Wait()
				assertEffects(t, db, 22)
				assert.Positive(t, sharedWith)
			}, map[string]testdb.Variant{"PostgreSQL": testdb.Plain["PostgreSQL"], "MariaDB": testdb.Plain["MariaDB"]})
		})
	}
}

// If every message hangs, the cause is elsewhere, and those that were never tried
// alone spend no attempt.
func TestBatchInWhichEverythingHangsIsDeferred(t *testing.T) {
	t.Parallel()
	d, db := testdb.Plain["PostgreSQL"].Create(t)
	handle := newInbox(t, db, inbox.Config{Dialect: d.Dialect, Timeout: 500 * time.Millisecond}).BatchHandler(func(ctx context.Context, _ []*message.Message, _ *sql.Tx) error {
		<-ctx.Done()
		return ctx.Err()
	})
	verdicts := make(chan dedup.VerdictKind)
	for i := range 40 {
		go func() { verdicts <- dedup.VerdictOf(handle(message.NewMessage(fmt.Sprint(i), nil))).Kind }()
	}
	counts := map[dedup.VerdictKind]int{}
	for range 40 {
		counts[<-verdicts]++
	}
	assert.Zero(t, counts[dedup.VerdictDone])
	assert.GreaterOrEqual(t, counts[dedup.VerdictDefer], 30)
}
