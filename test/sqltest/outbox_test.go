package sqltest

import (
	"bytes"
	"database/sql"
	"fmt"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/components/delay"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/outbox"
	"github.com/watermilldedup/watermill-dedup/dedup/pgxoutbox"
	"github.com/watermilldedup/watermill-dedup/dedup/sqlstore"
	"github.com/watermilldedup/watermill-dedup/internal/testenv/testdb"
)

func TestOutboxRelaysCommittedEventsWhole(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, db *sql.DB) {
		box, sink := newOutbox(t, d, db, outbox.Config{}), &eventSink{}
		const odd = "\x00\xff'\"\\,{}?$1 "
		binary := &message.Message{UUID: odd, Payload: []byte(odd), Metadata: message.Metadata{odd: odd, "": "", "k": "é"}}
		bare, later := &message.Message{}, message.NewMessage("later", bytes.Repeat([]byte{0xfe}, 40_000))
		due := time.Now().Add(time.Hour).UTC()
		later.SetContext(delay.WithContext(t.Context(), delay.Until(due)))

		require.NoError(t, box.begin(odd, message.NewMessage("rolled back", nil)).Rollback())
		box.commit(odd, binary, bare, later)
		box.commit(odd)
		lookalikes := []string{"", "a", "A", "a ", "a\x00", strings.Repeat("é", 127)}
		for i, topic := range lookalikes {
			box.transact(func(tx *sql.Tx) error {
				return box.Publisher(t.Context(), tx).Publish(topic, message.NewMessage(fmt.Sprint(i), nil))
			})
		}
		waiting, age, err := box.Backlog(t.Context())
		require.NoError(t, err)
		assert.EqualValues(t, 9, waiting)
		assert.Less(t, age, 5*time.Minute)

		stop := startRelay(t, box, sink)
		box.awaitBacklog(0)
		require.Len(t, bare.UUID, 36)
		require.Equal(t, []string{odd, bare.UUID, "later"}, sink.ids(odd))
		got := sink.events(odd)
		assert.True(t, got[0].Equals(binary), "%+v", got[0])
		assert.Empty(t, got[1].Payload)
		assert.Equal(t, later.Payload, got[2].Payload)
		assert.Equal(t, due.Format(time.RFC3339), got[2].Metadata[delay.DelayedUntilKey])
		for i, topic := range lookalikes {
			assert.Equal(t, []string{fmt.Sprint(i)}, sink.ids(topic), "%q", topic)
		}

		box.commit("a", message.NewMessage("after a rest", nil))
		sink.await(t, "a", 2)
		stop()
		assert.NoError(t, got[0].Context().Err(), "a subscriber may have been given the context")
		assert.Zero(t, testdb.Count(t, d.Open(t, 1), "SELECT (SELECT count(*) FROM dedup_outbox) + (SELECT count(*) FROM dedup_outbox_leases)"))
		assert.Empty(t, box.log.String())
		if strings.Contains(d.Params, "autocommit=0") {
			assert.Zero(t, testdb.Count(t, db, "SELECT @@autocommit + 0"), "the pool's sessions are as they were")
		}
	}, testdb.Plain, testdb.Unusual, testdb.Pooled, looseReads)
}

func TestOutboxRefusesBadEventsAndSettings(t *testing.T) {
	t.Parallel()
	d, db := testdb.Plain["SQLite"].Create(t)
	box, long := newOutbox(t, d, db, outbox.Config{MaxEventSize: 100}), strings.Repeat("x", 256)
	box.transact(func(tx *sql.Tx) error {
		for cause, event := range map[string]*message.Message{
			"it is nil": nil, "its ID has 256": {UUID: long}, "have 101 bytes": {Payload: make([]byte, 99), Metadata: message.Metadata{"k": "v"}},
			"MaxMetadataSize is 122880": {Metadata: message.Metadata{"k": strings.Repeat("v", 120<<10)}},
		} {
			err := box.Add(t.Context(), tx, "topic", message.NewMessage("good", nil), event)
			assert.ErrorIs(t, err, outbox.ErrInvalid)
			assert.ErrorContains(t, err, cause)
			assert.Equal(t, dedup.VerdictPermanent, dedup.VerdictOf(err).Kind)
		}
		assert.ErrorContains(t, box.Add(t.Context(), tx, long, &message.Message{}), "its topic has 256")
		return nil
	})
	assert.Zero(t, testdb.Count(t, db, "SELECT count(*) FROM dedup_outbox"))
	assert.ErrorContains(t, box.Add(t.Context(), nil, "topic", &message.Message{}), "transaction is nil")
	assert.ErrorContains(t, box.Relay(t.Context(), nil), "publisher is nil")

	for cause, config := range map[string]outbox.Config{
		"dialect": {}, "Lease": {Lease: 5}, "PollInterval": {PollInterval: -1}, "MaxEventSize": {MaxEventSize: -1},
		"MaxMetadataSize": {MaxMetadataSize: -1}, "prefix": {Dialect: d.Dialect, TablePrefix: "a b"},
	} {
		_, err := outbox.New(t.Context(), db, config)
		assert.ErrorContains(t, err, cause)
	}
}

func TestOutboxHasItsOwnTablesWhateverAHandlerSelects(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, db *sql.DB) {
		schema := "Odd-" + d.Name
		create, leave, back := `CREATE SCHEMA "`+schema+`"`, "SET LOCAL search_path = pg_catalog", "SELECT 1"
		if d.Dialect == sqlstore.MySQL {
			create, leave, back = "CREATE SCHEMA `"+schema+"`", "USE information_schema", "USE "+d.Name
		}
		testdb.Exec(t, db, create)
		var boxes []testOutbox
		for i, config := range []outbox.Config{{}, {TablePrefix: "shop_"}, {Schema: schema, TablePrefix: "shop_"}} {
			box := newOutbox(t, d, db, config)
			boxes = append(boxes, box)
			box.transact(func(tx *sql.Tx) error {
				_, err := tx.Exec(leave)
				require.NoError(t, err)
				require.NoError(t, box.Add(t.Context(), tx, "topic", message.NewMessage(fmt.Sprint(i), nil)))
				_, err = tx.Exec(back)
				return err
			})
		}
		for i, box := range boxes {
			sink := &eventSink{}
			startRelay(t, box, sink)
			box.awaitBacklog(0)
			assert.Equal(t, []string{fmt.Sprint(i)}, sink.ids("topic"))
		}
	}, testdb.Servers)
}

func TestOutboxOnPgxSharesItsTables(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, db *sql.DB) {
		pool, err := pgxpool.New(t.Context(), strings.Replace(d.DSN(), "?", "?pool_max_conns=1&", 1))
		require.NoError(t, err)
		t.Cleanup(pool.Close)
		native, err := pgxoutbox.New(t.Context(), pool, pgxoutbox.Config{TablePrefix: "shop_"})
		require.NoError(t, err)
		standard := newOutbox(t, d, db, outbox.Config{TablePrefix: "shop_", NoCreate: true})

		for _, relay := range []relayer{native, standard} {
			sink := &eventSink{}
			require.ErrorIs(t, pgx.BeginFunc(t.Context(), pool, func(tx pgx.Tx) error {
				require.NoError(t, native.Add(t.Context(), tx, "topic", message.NewMessage("rolled back", nil)))
				return native.Add(t.Context(), tx, "topic", nil)
			}), pgxoutbox.ErrInvalid)
			require.NoError(t, pgx.BeginFunc(t.Context(), pool, func(tx pgx.Tx) error {
				require.NoError(t, native.Add(t.Context(), tx, "topic", numberedEvents("pgx", 2)...))
				return native.Publisher(t.Context(), tx).Publish("topic", message.NewMessage("\xff", []byte{0}))
			}))
			standard.commit("topic", message.NewMessage("sql", nil))
			waiting, _, err := native.Backlog(t.Context())
			require.NoError(t, err)
			assert.EqualValues(t, 4, waiting)

			stop := startRelay(t, relay, sink)
			standard.awaitBacklog(0)
			stop()
			assert.Equal(t, []string{"pgx0", "pgx1", "\xff", "sql"}, sink.ids("topic"))
		}
		require.NoError(t, native.Close())
		assert.NoError(t, pool.Ping(t.Context()))
	}, postgresOnly, testdb.Pooled)
}

func TestOutboxReplicasStartTogether(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, _ *sql.DB) {
		var wg sync.WaitGroup
		for range 4 {
			db := d.Open(t, 2)
			wg.Go(func() {
				if box, err := outbox.New(t.Context(), db, outbox.Config{Dialect: d.Dialect}); assert.NoError(t, err) {
					assert.NoError(t, box.Close())
				}
			})
		}
		wg.Wait()
	}, testdb.Plain)
}

// The files in testdata are what users' databases hold, and must stay readable.
func TestOutboxGoldenSchemaAndRows(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, db *sql.DB) {
		config := outbox.Config{Dialect: d.Dialect, NoCreate: true}
		_, err := outbox.New(t.Context(), db, config)
		require.ErrorContains(t, err, "run the SQL that Schema returns")

		golden, err := os.ReadFile("testdata/outbox.v1." + string(d.Dialect) + ".sql")
		require.NoError(t, err)
		schema, err := outbox.Schema(d.Dialect)
		require.NoError(t, err)
		assert.Equal(t, string(golden), schema)
		testdb.Exec(t, db, strings.Split(strings.TrimSuffix(string(golden), ";\n"), ";")...)

		literal := func(hex string) string {
			return fmt.Sprintf(map[bool]string{true: `'\x%s'`, false: "x'%s'"}[d.Dialect == sqlstore.Postgres], hex)
		}
		topic, id, data := literal("74"), literal("6964"), literal("0001016b0176026f6b")
		testdb.Exec(t, db,
			"INSERT INTO dedup_outbox (topic, stamp, added_at, size, id, data) VALUES ("+topic+", 7, 946684800000, 9, "+id+", "+data+")",
			"INSERT INTO dedup_outbox_leases VALUES ("+topic+", 0, 946684800000, 3, "+literal("6e6f")+")")
		want := &message.Message{UUID: "id", Metadata: message.Metadata{"k": "v"}, Payload: []byte("ok")}
		box, sink := newOutbox(t, d, db, config), &eventSink{}
		box.commit("t", want)
		assert.Equal(t, 2, testdb.Count(t, db, "SELECT count(*) FROM dedup_outbox WHERE size = 9 AND topic = "+topic+" AND id = "+id+" AND data = "+data))
		_, age, err := box.Backlog(t.Context())
		require.NoError(t, err)
		assert.WithinDuration(t, time.UnixMilli(946684800000), time.Now().Add(-age), time.Minute)

		stop := startRelay(t, box, sink)
		sink.await(t, "t", 2)
		stop()
		assert.True(t, want.Equals(sink.events("t")[0]))

		testdb.Exec(t, db, "UPDATE dedup_schema SET version = 2 WHERE name = 'dedup_outbox'")
		_, err = outbox.New(t.Context(), db, config)
		assert.ErrorContains(t, err, "upgrade the program")
	}, testdb.Plain)
}
