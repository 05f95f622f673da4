package transports

import (
	"database/sql"
	"encoding/json"
	"fmt"
	"os"
	"strconv"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/internal/testenv/testdb"
)

// programs are the table's columns.
var programs = []struct {
	name, transport string
	writes          writes
}{
	{"sql", SQL, directly},
	{"sql in its transaction", SQL, inTransaction},
	{"sql with the inbox", SQL, throughInbox},
	{"redisstream", RedisStream, directly},
	{"nats", NATS, directly},
	{"kafka", Kafka, directly},
}

// scenarios are its rows. Each returns once its faults are over, with a replica
// still running.
var scenarios = []struct {
	name string
	play func(*cell)
}{
	{"ack deadline", func(c *cell) {
		c.SlowOrder = "5"
		c.publish()
		c.start()
		c.awaitDrained()
		// Kafka hands over a message from each partition. Elsewhere there are the
		// slow delivery, one that waits for it, and one that has just been given up.
		most := 3
		if c.Topic.Transport == Kafka {
			most = kafkaPartitions
		}
		assert.LessOrEqual(c, c.count("SELECT max(in_hand) FROM deliveries"), most)
	}},
	{"store outage", func(c *cell) {
		store := testenv.StartRedisWith(c, "redis-server", "--appendonly", "yes", "--appendfsync", "always")
		c.Store, c.Work = store.Addr, 10*time.Millisecond
		c.publish()
		c.start()
		c.awaitDeliveries(10)
		store.Kill()
		c.publish()
		time.Sleep(3 * c.Topic.AckDeadline)
		assert.Less(c, c.count("SELECT count(DISTINCT id) FROM effects"), c.orders, "nothing runs without the store")
		store.Start()
	}},
	{"kill -9", func(c *cell) {
		c.Lease, c.KillAfter = 3*time.Second, "10"
		c.publish()
		require.Equal(c, -1, c.start().Wait(time.Minute))
		c.KillAfter = ""
		c.start()
		if c.Writes == directly {
			c.awaitDrained()
			c.excuseKilled("10")
		}
	}},
	{"shutdown under load", func(c *cell) {
		c.Work = 20 * time.Millisecond
		for range 2 {
			c.publish()
			before, process := c.count("SELECT count(*) FROM deliveries"), c.start()
			c.awaitDeliveries(before + 8)
			c.stop(process)
		}
		c.start()
	}},
	{"two replicas", func(c *cell) {
		c.Work = 5 * time.Millisecond
		c.start()
		c.start()
		for round := 0; c.count("SELECT count(DISTINCT pid) FROM deliveries") < 2; round++ {
			require.Less(c, round, 100, "one replica got every message")
			c.publish()
			c.awaitDrained()
		}
	}},
	{"failures", func(c *cell) {
		c.FailFirst = true
		c.publish()
		c.start()
		c.awaitDrained()
		assert.Positive(c, c.count("SELECT count(*) FROM deliveries WHERE NOT acked"))
	}},
	{"duplicates", func(c *cell) {
		c.publish()
		c.start()
	}},
}

// In every cell each order is sent twice, and must take effect once. There are two
// exceptions: see excuseKilled, and the end of check.
func TestScenarios(t *testing.T) {
	t.Parallel()
	for _, scenario := range scenarios {
		for _, program := range programs {
			t.Run(scenario.name+"/"+program.name, func(t *testing.T) {
				t.Parallel()
				c := newCell(t, program.transport, program.writes)
				scenario.play(c)
				c.check()
			})
		}
	}
}

var guardStore = testenv.Shared(testenv.StartRedis)

// cell is one scenario on one program. Its ledger is two tables in PostgreSQL,
// which is what lets an effect be part of watermill-sql's transaction.
type cell struct {
	*testing.T
	replica   // the settings for the next one that is started
	db        *sql.DB
	processes []*testenv.Process
	orders    int             // published so far
	excused   map[string]bool // orders that may take effect twice
}

func newCell(t *testing.T, transport string, writes writes) *cell {
	c := &cell{T: t, excused: map[string]bool{}}
	c.replica = replica{Topic: NewTopic(t, transport, testenv.Name(t), time.Second), Writes: writes, Store: guardStore().Addr}
	c.Ledger = c.Topic.Addr
	if transport != SQL {
		c.Ledger = testdb.Postgres().Create(t).DSN()
	}
	c.db = openPostgres(t, c.Ledger)
	testdb.Exec(t, c.db,
		"CREATE UNLOGGED TABLE effects (id text)",
		"CREATE UNLOGGED TABLE deliveries (copy text, acked bool, pid int, in_hand int)")
	return c
}

// copyHeader tells the copies of an order apart.
const copyHeader = "copy"

// publish sends twenty more orders, each twice.
func (c *cell) publish() {
	var messages []*message.Message
	for range 20 {
		for n := range 2 {
			msg := message.NewMessage(strconv.Itoa(c.orders), []byte("{}"))
			msg.Metadata.Set(copyHeader, fmt.Sprint(c.orders, "/", n))
			messages = append(messages, msg)
		}
		c.orders++
	}
	c.Topic.Publish(c, messages...)
}

func (c *cell) start() *testenv.Process {
	settings, err := json.Marshal(c.replica)
	require.NoError(c, err)
	program, err := os.Executable()
	require.NoError(c, err)
	process := testenv.Run(c, &testenv.Process{Path: program, Env: []string{replicaVariable + "=" + string(settings), "GORACE=atexit_sleep_ms=0"}})
	c.processes = append(c.processes, process)
	c.Cleanup(func() {
		if c.Failed() {
			c.Log(process.Output())
		}
	})
	return process
}

func (c *cell) stop(process *testenv.Process) {
	require.Zero(c, process.Stop(), "the replica's exit code")
}

func (c *cell) count(query string) int { return testdb.Count(c, c.db, query) }

func (c *cell) await(what string, n int, query string) {
	c.Helper()
	testenv.AwaitCount(c, what, n, func() int { return c.count(query) })
}

func (c *cell) awaitDeliveries(n int) { c.await("deliveries", n, "SELECT count(*) FROM deliveries") }

// awaitDrained waits until both copies of every order are through, and none is lost.
func (c *cell) awaitDrained() {
	c.Helper()
	c.await("acked copies", 2*c.orders, "SELECT count(DISTINCT copy) FROM deliveries WHERE acked")
	c.await("orders that took effect", c.orders, "SELECT count(DISTINCT id) FROM effects")
}

// excuseKilled allows a second effect to the orders whose process died between
// their effect and their completion, which is case 1 of docs/guarantees.md. One is
// killed there on purpose; Kafka's other partitions may each have had another.
func (c *cell) excuseKilled(order string) {
	doubled := c.doubled()
	require.Equal(c, 2, doubled[order])
	c.excused[order] = true
	if c.Topic.Transport == Kafka {
		require.LessOrEqual(c, len(doubled), kafkaPartitions)
		for id, effects := range doubled {
			c.excused[id] = effects == 2
		}
	}
}

func (c *cell) doubled() map[string]int {
	rows, err := c.db.Query("SELECT id, count(*) FROM effects GROUP BY id HAVING count(*) > 1")
	require.NoError(c, err)
	defer rows.Close()
	doubled := map[string]int{}
	for rows.Next() {
		var id string
		var effects int
		require.NoError(c, rows.Scan(&id, &effects))
		doubled[id] = effects
	}
	require.NoError(c, rows.Err())
	return doubled
}

func (c *cell) check() {
	c.awaitDrained()
	var logs string
	for _, process := range c.processes {
		if process.Running() {
			c.stop(process)
		}
		logs += process.Output()
	}
	doubled := c.doubled()
	c.Logf("%d orders, none lost, %d took effect again", c.orders, len(doubled))
	if c.Writes == inTransaction {
		// The Guard can record nothing for this program, and must say so.
		assert.Contains(c, logs, "HandlerTx")
		return
	}
	assert.NotContains(c, logs, "HandlerTx")
	for id, effects := range doubled {
		assert.True(c, c.excused[id], "order %s took effect %d times", id, effects)
	}
}
