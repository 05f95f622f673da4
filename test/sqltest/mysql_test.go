package sqltest

import (
	"bytes"
	"context"
	"database/sql"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/inbox"
	"github.com/watermilldedup/watermill-dedup/dedup/sqlstore"
	"github.com/watermilldedup/watermill-dedup/internal/record"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/internal/testenv/testdb"
)

var (
	mySQLs       = map[string]testdb.Variant{"MariaDB": testdb.Plain["MariaDB"], "MySQL": testdb.Plain["MySQL"]}
	noAutocommit = map[string]testdb.Variant{"autocommit off": {Server: testdb.MySQL, Params: "autocommit=0", Conns: 8}}
)

// ddl commits tx, as a side effect.
func ddl(tx *sql.Tx) error {
	_, err := tx.Exec("CREATE TABLE IF NOT EXISTS monthly (n INT)")
	return err
}

func TestDDLBeforeAFailureLosesNothing(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, db *sql.DB) {
		var log testenv.Log
		in := newInbox(t, db, inbox.Config{Dialect: d.Dialect, Logger: log.Logger()})
		var tries testenv.Ledger
		work := func(tx *sql.Tx, name string) error {
			if err := ddl(tx); err != nil {
				return err
			}
			if tries.Add(name) == 1 {
				return errBoom
			}
			return effect(tx, name)
		}
		for name, handle := range map[string]message.NoPublishHandlerFunc{
			"Handler":      in.Handler(func(msg *message.Message, tx *sql.Tx) error { return work(tx, msg.UUID) }),
			"BatchHandler": in.BatchHandler(func(_ context.Context, all []*message.Message, tx *sql.Tx) error { return work(tx, all[0].UUID) }),
			"DoTx": func(msg *message.Message) error {
				tx := begin(t, db)
				_, err := in.DoTx(t.Context(), tx, dedup.Call{Key: msg.UUID}, func(context.Context, *sql.Tx) ([]byte, error) { return nil, work(tx, msg.UUID) })
				if err != nil {
					return err
				}
				return tx.Commit()
			},
		} {
			require.ErrorIs(t, handle(message.NewMessage(name, nil)), errBoom)
			for range 2 {
				require.NoError(t, handle(message.NewMessage(name, nil)), name)
			}
		}
		d.Params = ""
		assertEffects(t, d.Open(t, 1), 3)
		assert.Contains(t, log.String(), "keep DDL")
	}, mySQLs, noAutocommit)
}

func TestDuplicateWaitsForAHandlerThatRanDDL(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, db *sql.DB) {
		in, call := newInbox(t, db, inbox.Config{Dialect: d.Dialect}), dedup.Call{Key: "a"}
		second := make(chan dedup.Result, 1)
		_, err := in.Do(t.Context(), call, func(ctx context.Context, tx *sql.Tx) ([]byte, error) {
			require.NoError(t, ddl(tx))
			other := begin(t, db)
			_, err := in.DoTx(ctx, other, call, effecting("a", "", nil))
			assert.ErrorIs(t, err, dedup.ErrBusy)
			require.NoError(t, other.Commit())
			go func() {
				got, err := in.Do(t.Context(), call, effecting("a", "second", nil))
				assert.NoError(t, err)
				second <- got
			}()
			time.Sleep(100 * time.Millisecond)
			return []byte("first"), effect(tx, "a")
		})
		require.NoError(t, err)
		assert.Equal(t, dedup.Result{Data: []byte("first"), Replayed: true}, <-second)
		assertEffects(t, db, 1)
	}, mySQLs)
}

// This row is what a process leaves if it is killed after its handler's DDL. Its
// lease ends 86,100 s before it expires, which is in half a second.
func TestGoldenPendingMarker(t *testing.T) {
	t.Parallel()
	d, db := testdb.Plain["MariaDB"].Create(t)
	in := newInbox(t, db, inbox.Config{Dialect: d.Dialect})
	written := time.Now()
	testdb.Exec(t, db, "INSERT INTO dedup_inbox VALUES (x'016e0173016b', -(86100 * 4294967296 + 7), @@timestamp*1000 + 86100500, x'0000')")
	status, err := in.Inspect(t.Context(), "s", "k")
	require.NoError(t, err)
	assert.Equal(t, dedup.Absent, status.State)
	handle := in.With(dedup.MiddlewareConfig{Scope: "s"}).Handler(func(_ *message.Message, tx *sql.Tx) error { return effect(tx, "k") })
	require.NoError(t, handle(message.NewMessage("k", nil)))
	assert.Greater(t, time.Since(written), 400*time.Millisecond, "it did not wait for the lease")
	assertEffects(t, db, 1)
}

// The first release ignores a stamp's sign, and skips the work of any marker whose
// data it can decode.
func TestPendingMarkerIsNoRecordToAnOlderReplica(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, db *sql.DB) {
		in := newInbox(t, db, inbox.Config{Dialect: d.Dialect})
		for _, call := range []dedup.Call{{Key: "a"}, {Key: "b", Fingerprint: []byte("content")}} {
			stored := func() (record.Body, error) {
				var data []byte
				require.NoError(t, db.QueryRow("SELECT data FROM dedup_inbox WHERE id LIKE ?", "%"+call.Key).Scan(&data))
				return record.Decode(data)
			}
			_, err := in.Do(t.Context(), call, func(_ context.Context, tx *sql.Tx) ([]byte, error) {
				require.NoError(t, ddl(tx))
				_, err := stored()
				assert.Error(t, err)
				return nil, nil
			})
			require.NoError(t, err)
			body, err := stored()
			require.NoError(t, err)
			assert.Equal(t, record.Body{Sum: record.SumOf(call.Fingerprint)}, body)
		}
	}, mySQLs)
}

func TestHandlerThatCommitsByItselfRunsOnce(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, db *sql.DB) {
		handle := newInbox(t, db, inbox.Config{Dialect: d.Dialect}).Handler(func(_ *message.Message, tx *sql.Tx) error {
			require.NoError(t, effect(tx, "a"))
			return tx.Commit()
		})
		for range 2 {
			require.NoError(t, handle(message.NewMessage("a", nil)))
		}
		assertEffects(t, db, 1)
	}, testdb.Plain)
}

func TestWritesAreCommittedWithAutocommitOff(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, observer *sql.DB) {
		for name, params := range map[string]string{"from the start": "autocommit=0", "later": ""} {
			d.Params = params
			db := d.Open(t, 1)
			store, in := newStore(t, db, sqlstore.Config{Dialect: d.Dialect}), newInbox(t, db, inbox.Config{Dialect: d.Dialect})
			testdb.Exec(t, db, "SET autocommit = 0")
			assert.Equal(t, 2, testdb.Count(t, observer, "SELECT count(*) FROM dedup_schema"))

			for _, verb := range []dedup.Verb{dedup.Claim, dedup.Complete} {
				replies, err := store.Apply(t.Context(), []dedup.Op{{Verb: verb, ID: dedup.ID{Key: name}, Owner: dedup.Owner{1}, TTL: time.Hour}})
				require.NoError(t, err)
				require.True(t, replies[0].Applied, replies[0].Err)
			}
			assert.Equal(t, 1, testdb.Count(t, observer, fmt.Sprintf("SELECT count(*) FROM dedup_records WHERE state = 2 AND id LIKE '%%%s'", name)), name)

			_, err := in.Do(t.Context(), dedup.Call{Key: name}, effecting(name, "", nil))
			require.NoError(t, err)
			_, err = in.Forget(t.Context(), "", name)
			require.NoError(t, err)
			assert.Zero(t, testdb.Count(t, observer, "SELECT count(*) FROM dedup_inbox"), name)
			require.NoError(t, db.Close())
		}
	}, mySQLs)
}

// A proxy may send any read outside a transaction to a replica that lags.
func TestMarkersAreReadOnlyInTransactions(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, _ *sql.DB) {
		db, proxy := throughProxy(t, d)
		in := newInbox(t, db, inbox.Config{Dialect: d.Dialect, PurgeInterval: -1})
		var inTransaction atomic.Bool
		var bareReads atomic.Int64
		proxy.LoseReply(func(request []byte) bool { // It only watches, and loses nothing.
			switch {
			case bytes.Contains(request, []byte("COMMIT")), bytes.Contains(request, []byte("ROLLBACK")):
				inTransaction.Store(false)
			case bytes.Contains(request, []byte("START TRANSACTION")):
				inTransaction.Store(true)
			case bytes.Contains(request, []byte("dedup_inbox")) && !inTransaction.Load():
				bareReads.Add(1)
			}
			return false
		})
		_, err := in.Do(t.Context(), dedup.Call{Key: "a"}, effecting("a", "", nil))
		require.NoError(t, err)
		status, err := in.Inspect(t.Context(), "", "a")
		require.NoError(t, err)
		assert.Equal(t, dedup.Done, status.State)
		assert.Zero(t, bareReads.Load())
	}, mySQLs)
}

// The server converts text parameters to the connection's character set, in which
// these keys would all be question marks.
func TestKeysSurviveTheSessionsCharacterSet(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, plain *sql.DB) {
		d.Params = "character_set_connection=latin1"
		converting := d.Open(t, 1)
		for _, db := range []*sql.DB{converting, plain} {
			in := newInbox(t, db, inbox.Config{Dialect: d.Dialect})
			for _, key := range []string{"注", "文", "\xff\x00"} {
				_, err := in.Do(t.Context(), dedup.Call{Key: key, Fingerprint: []byte(key)}, effecting(key, "", nil))
				require.NoError(t, err)
			}
		}
		assertEffects(t, plain, 3)
	}, mySQLs)
}

// A statement that is prepared once must still read the clock each time it runs.
func TestMarkersExpireFromWhenTheyWereWritten(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, _ *sql.DB) {
		db := d.Open(t, 1)
		in := newInbox(t, db, inbox.Config{Dialect: d.Dialect})
		for _, key := range []string{"a", "b"} {
			time.Sleep(20 * time.Millisecond)
			_, err := in.Do(t.Context(), dedup.Call{Key: key}, effecting(key, "", nil))
			require.NoError(t, err)
		}
		assert.GreaterOrEqual(t, testdb.Count(t, db, "SELECT max(expires_at) - min(expires_at) FROM dedup_inbox"), 20)
	}, mySQLs)
}

// The server's limit is shared with all its clients, so it can be reached at any time.
func TestInboxWorksWhereNothingCanBePrepared(t *testing.T) {
	t.Parallel()
	d := testdb.StartMariaDB(t).Create(t)
	db := d.Open(t, 2)
	db.SetMaxIdleConns(0) // Each transaction gets a connection that has prepared nothing.
	before := newInbox(t, db, inbox.Config{Dialect: d.Dialect})
	testdb.Exec(t, db, "SET GLOBAL max_prepared_stmt_count = 0")
	after := newInbox(t, db, inbox.Config{Dialect: d.Dialect})
	for key, in := range map[string]*inbox.Inbox{"before": before, "after": after} {
		for range 2 {
			_, err := in.Do(t.Context(), dedup.Call{Key: key}, effecting(key, "", nil))
			require.NoError(t, err)
		}
	}
	assertEffects(t, db, 2)
}
