package sqltest

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/inbox"
	"github.com/watermilldedup/watermill-dedup/dedup/pgxinbox"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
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

// After a long run of fresh messages, large batches insert their markers with no
// clause for conflicts. The server logs an error for one that is wrong.
func TestDuplicatesAfterALongRunOfFreshMessages(t *testing.T) {
	t.Parallel()
	server := testdb.StartPostgres(t)
	const callers, each = 256, 50
	const insert = "INSERT INTO effects SELECT unnest($1::text[])"
	for _, driver := range []string{"database/sql", "pgx"} {
		d := server.Create(t)
		db := d.Open(t, 8)
		holding, release := make(chan struct{}), make(chan struct{})
		hold := func(all []*message.Message) {
			if strings.HasPrefix(all[0].UUID, "hold") {
				holding <- struct{}{}
				<-release
			}
		}
		handle := newInbox(t, db, inbox.Config{Dialect: d.Dialect}).BatchHandler(func(ctx context.Context, all []*message.Message, tx *sql.Tx) error {
			hold(all)
			_, err := tx.ExecContext(ctx, insert, idsOf(all))
			return err
		})
		if driver == "pgx" {
			handle = newPgxInbox(t, d.PgxPool(t, 8), pgxinbox.Config{}).BatchHandler(func(ctx context.Context, all []*message.Message, tx pgx.Tx) error {
				hold(all)
				_, err := tx.Exec(ctx, insert, idsOf(all))
				return err
			})
		}
		send := func(id string) { assert.NoError(t, handle(message.NewMessage(id, nil))) }
		var senders, holders sync.WaitGroup
		for caller := range callers {
			senders.Go(func() {
				for n := range each {
					send(fmt.Sprint(caller, n))
				}
			})
		}
		senders.Wait()

		// While two batches hang, the next is a large one. Half of its messages are new.
		for i := range 2 {
			holders.Go(func() { send(fmt.Sprint("hold", i)) })
			<-holding
		}
		for caller := range callers {
			senders.Go(func() { send(fmt.Sprint(caller, each-caller%2)) })
		}
		senders.Wait()
		close(release)
		holders.Wait()
		assertEffects(t, db, callers*each+2+callers/2)
	}
	testenv.Await(t, time.Minute, "a lost bet", func() error {
		if !strings.Contains(server.Output(), "duplicate key") {
			return errors.New("the server has logged none")
		}
		return nil
	})
}

// pgx's default pool has four connections on a small machine. Four batches would take
// them all, and then wait for ever for one more.
func TestBatchesLeaveRoomInASmallPool(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, _ *sql.DB) {
		db, pool := d.Open(t, 4), d.PgxPool(t, 4)
		lookUp := func(ctx context.Context, ping func(context.Context) error) error {
			time.Sleep(20 * time.Millisecond) // Other batches start meanwhile.
			ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
			defer cancel()
			if !t.Failed() {
				assert.NoError(t, ping(ctx))
			}
			return nil
		}
		for name, handle := range map[string]message.NoPublishHandlerFunc{
			"database/sql": newInbox(t, db, inbox.Config{Dialect: d.Dialect, MaxBatch: 64}).BatchHandler(func(ctx context.Context, _ []*message.Message, _ *sql.Tx) error {
				return lookUp(ctx, db.PingContext)
			}),
			"pgx": newPgxInbox(t, pool, pgxinbox.Config{MaxBatch: 64}).BatchHandler(func(ctx context.Context, _ []*message.Message, _ pgx.Tx) error {
				return lookUp(ctx, pool.Ping)
			}),
		} {
			var senders sync.WaitGroup
			for caller := range 400 {
				senders.Go(func() { assert.NoError(t, handle(message.NewMessage(fmt.Sprint(name, caller), nil))) })
			}
			senders.Wait()
		}
	}, onPostgres)
}

func idsOf(messages []*message.Message) []string {
	ids := make([]string, len(messages))
	for i, msg := range messages {
		ids[i] = msg.UUID
	}
	return ids
}
