package faults

import (
	"database/sql"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/consumer"
	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/memstore"
	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/internal/testenv/testdb"
)

// chain is orders → billing → shipping → this process. Each service has two
// replicas and a database of its own; billing uses database/sql and shipping pgx.
type chain struct {
	t        *testing.T
	journal  *journal
	broker   *testenv.RabbitMQ
	server   *testdb.Server
	services []*chainService

	sent    int
	end     testenv.Ledger // It counts by payload what passes the Guard at the end.
	repeats *testenv.Events
}

type chainService struct {
	child
	db       *sql.DB
	replicas []*testenv.Process
}

// The tables have no unique key, so a doubled effect would show as a row too many.
func TestChainIsExactlyOnce(t *testing.T) {
	t.Parallel()
	rounds, orders := 1, 60
	if testenv.Soak {
		rounds, orders = 4, 1000
	}
	c := startChain(t)
	for range rounds {
		for _, s := range c.services {
			for _, point := range []string{s.Link.DieBefore, s.Link.DieAfter} {
				c.killRelay(s, point, orders)
			}
			c.during(orders, func() {
				s.replicas[0].Kill()
				c.restart(s.replicas[0])
			})
		}
		c.during(orders, func() {
			c.server.Crash()
			c.server.Start()
		})
		c.during(orders, func() {
			c.broker.Stop()
			c.broker.Start()
		})
		c.dumpAndRestore(orders)
	}
	c.send(0, c.sent) // Every order comes once more, and finds its restored marker.
	c.send(c.sent, c.sent+orders)

	c.end.AwaitKeys(t, c.sent)
	for _, s := range c.services {
		awaitDrained(t, c.broker, s.Queue)
		c.awaitOutbox(s, func(waiting int) bool { return waiting == 0 })
		assert.Equal(t, c.sent, testdb.Count(t, s.db, "SELECT count(DISTINCT payload) FROM effects"), s.Queue)
		assert.Equal(t, c.sent, testdb.Count(t, s.db, "SELECT count(*) FROM effects"), s.Queue)
		assert.Zero(t, c.broker.Depth(t, rabbit.Queues(s.Queue).Dead()))
	}
	awaitDrained(t, c.broker, "end")
	assert.Equal(t, c.sent, c.end.Keys())
	assert.Empty(t, c.end.Doubled())
	assert.Positive(t, c.repeats.Count(dedup.Duplicate), "the kills made the last relay repeat itself")
}

func startChain(t *testing.T) *chain {
	c := &chain{t: t, journal: newJournal(t), broker: testenv.StartRabbitMQ(t), server: testdb.StartPostgres(t)}
	guard := testenv.NewGuard(t, memstore.New(memstore.Config{}), dedup.Config{})
	c.repeats = guard.Events
	end, err := consumer.New(consumer.Config{URL: c.broker.URL(), Guard: guard.Guard, Logger: guard.Log.Logger()})
	require.NoError(t, err)
	end.Handle("end", func(msg *message.Message) error {
		c.end.Add(string(msg.Payload))
		return nil
	})
	testenv.Start(t, end)

	for _, queues := range [][2]string{{"billing", "shipping"}, {"shipping", "end"}} {
		dir, database := t.TempDir(), c.server.Create(t)
		s := &chainService{db: database.Open(t, 2), child: child{
			AMQP: c.broker.URL(), Queue: queues[0], Journal: c.journal.path, Lease: time.Second, Database: &database,
			Link: &chainLink{Next: queues[1], Pgx: queues[0] == "shipping", Hold: dir + "/hold", DieBefore: dir + "/before", DieAfter: dir + "/after"},
		}}
		testdb.Exec(t, s.db, "CREATE TABLE effects (payload TEXT)")
		c.services = append(c.services, s)
	}
	c.startReplicas()
	return c
}

func (c *chain) startReplicas() {
	ready := len(c.journal.of("ready"))
	for _, s := range c.services {
		s.replicas = []*testenv.Process{c.journal.spawn(s.child), c.journal.spawn(s.child)}
	}
	c.journal.await(ready+2*len(c.services), "ready")
}

func (c *chain) restart(replica *testenv.Process) {
	ready := len(c.journal.of("ready"))
	replica.Start()
	c.journal.await(ready+1, "ready")
}

// send publishes the orders with the numbers from first up to last.
func (c *chain) send(first, last int) {
	var orders []amqp.Publishing
	for n := first; n < last; n++ {
		orders = append(orders, amqp.Publishing{MessageId: fmt.Sprint(n), Body: fmt.Append(nil, "order ", n)})
	}
	c.broker.Publish(c.t, c.services[0].Queue, orders...)
	c.sent = max(c.sent, last)
}

// during strikes while new orders are on their way, and waits until they arrive.
func (c *chain) during(orders int, fault func()) {
	c.send(c.sent, c.sent+orders)
	fault()
	c.end.AwaitKeys(c.t, c.sent)
}

// killRelay has whichever replica relays next die at a point, with its lease in hand.
func (c *chain) killRelay(s *chainService, point string, orders int) {
	require.NoError(c.t, os.WriteFile(point, nil, 0o600))
	c.during(orders, func() {
		select {
		case <-s.replicas[0].Exited():
			c.restart(s.replicas[0])
		case <-s.replicas[1].Exited():
			c.restart(s.replicas[1])
		case <-time.After(2 * time.Minute):
			c.t.Fatal("no relay has reached", point)
		}
	})
}

func (c *chain) awaitOutbox(s *chainService, enough func(waiting int) bool) {
	testenv.Await(c.t, 2*time.Minute, "the outbox of "+s.Queue, func() error {
		var waiting int
		err := s.db.QueryRow("SELECT count(*) FROM dedup_outbox").Scan(&waiting)
		if err == nil && !enough(waiting) {
			err = fmt.Errorf("it has %d events", waiting)
		}
		return err
	})
}

// dumpAndRestore moves both databases to a new server, whose transaction IDs
// start afresh, while both outboxes hold events.
func (c *chain) dumpAndRestore(orders int) {
	for _, s := range slices.Backward(c.services) {
		c.awaitOutbox(s, func(waiting int) bool { return waiting == 0 })
		require.NoError(c.t, os.WriteFile(s.Link.Hold, nil, 0o600))
		c.send(c.sent, c.sent+orders)
		c.awaitOutbox(s, func(waiting int) bool { return waiting >= orders })
	}
	for _, s := range c.services {
		for _, replica := range s.replicas {
			replica.Kill()
		}
	}

	old := c.server
	c.server = testdb.StartPostgres(c.t)
	for _, s := range c.services {
		dump, restored := filepath.Join(c.t.TempDir(), "dump"), c.server.Create(c.t)
		c.runPostgresTool("pg_dump", "--format=custom", "--file", dump, "--dbname", s.Database.DSN())
		c.runPostgresTool("pg_restore", "--exit-on-error", "--dbname", restored.DSN(), dump)
		s.Database, s.db = &restored, restored.Open(c.t, 2)
		require.NoError(c.t, os.Remove(s.Link.Hold))
	}
	old.Crash()
	c.startReplicas()
	c.end.AwaitKeys(c.t, c.sent)
}

func (c *chain) runPostgresTool(name string, args ...string) {
	out, err := exec.Command(filepath.Join(filepath.Dir(c.server.Path), name), args...).CombinedOutput()
	require.NoError(c.t, err, "%s: %s", name, out)
}
