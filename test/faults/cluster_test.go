//go:build soak

package faults

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

func TestRabbitMQClusterLosesItsLeader(t *testing.T) {
	nodes := testenv.StartRabbitMQCluster(t)
	s := startService(t, setting{urls: []string{nodes[0].URL(), nodes[1].URL(), nodes[2].URL()}})
	for range 2 {
		s.under(func() {
			leader := nodes[2].Ctl("eval", `{ok, Q} = rabbit_amqqueue:lookup(rabbit_misc:r(<<"/">>, queue, <<"`+s.queue+`">>)), element(2, amqqueue:get_pid(Q)).`)
			i := slices.IndexFunc(nodes, func(node *testenv.RabbitMQ) bool { return node.Node == leader })
			require.GreaterOrEqual(t, i, 0, leader)
			nodes[i].Kill()
			s.ledger.AwaitKeys(t, s.sent.Keys()+100) // orders flow without it
			nodes[i].Start()
		})
	}
	s.verify(false)
}

// The dead node's consumers go on being counted, unless their queue has a single active one.
func TestOrderedQueueOutlivesItsActiveReplicasNode(t *testing.T) {
	nodes := testenv.StartRabbitMQCluster(t)
	var verify []func()
	for _, partitions := range []int{0, 4} {
		c, j := child{Redis: redisServer().Addr, Queue: testenv.Name(t), Lease: 2 * time.Second}, newJournal(t)
		c.Journal, c.OrderBy, c.Partitions, c.Concurrency, c.Work = j.path, "account", partitions, 4, 20*time.Millisecond
		nodes[0].Declare(t, c.Queue, testenv.Quorum())
		for _, node := range []int{2, 0, 1} {
			c.AMQP = nodes[node].URL()
			j.start(c)
			c.Partitions = partitions / 2 // The successor must also change the layout.
		}
		s := &stream{random: rand.New(rand.NewPCG(1, 1)), keys: 20, sent: map[string]int{}}
		nodes[0].Publish(t, c.Queue, s.next(2000)...)
		j.await(50, "effect")
		verify = append(verify, func() {
			testenv.AwaitCount(t, "effects", s.total, func() int { return len(j.ledger()) })
			nodes[0].Publish(t, c.Queue, s.next(50)...)
			testenv.AwaitCount(t, "effects", s.total, func() int { return len(j.ledger()) })
			assert.Zero(t, s.verify(t, j.of("effect")))
		})
	}
	nodes[2].Kill()
	for _, check := range verify {
		check()
	}
}

// The token moves on, while the first replica's connection stays up.
func TestOrderSurvivesABreakBetweenNodes(t *testing.T) {
	nodes := testenv.StartRabbitMQCluster(t)
	c, j := child{Redis: redisServer().Addr, Queue: testenv.Name(t), Lease: 2 * time.Second, OrderBy: "account"}, newJournal(t)
	c.Journal = j.path
	nodes[0].Declare(t, c.Queue, testenv.Quorum())
	active := rabbit.Queues(c.Queue).Active()
	nodes[0].Declare(t, active, amqp.Table{"x-queue-type": "quorum", "x-single-active-consumer": true})
	c.AMQP, c.Work = nodes[2].URL(), 100*time.Millisecond
	j.start(c)
	c.AMQP, c.Work = nodes[0].URL(), 0
	j.start(c)
	nodes[2].Ctl("eval", "erlang:disconnect_node('"+nodes[0].Node+"').")
	s := &stream{random: rand.New(rand.NewPCG(1, 1)), keys: 1, sent: map[string]int{}}
	for range 60 {
		nodes[0].Publish(t, c.Queue, s.next(3)...)
		time.Sleep(400 * time.Millisecond)
	}
	testenv.AwaitCount(t, "effects", s.total, func() int { return len(j.ledger()) })
	s.verify(t, j.of("effect"))
}

// Its backlog may be what the broker is short of memory for.
func TestOrderedQueueStartsUnderAMemoryAlarm(t *testing.T) {
	alarmed := testenv.StartRabbitMQ(t)
	for _, partitions := range []int{0, 4} {
		c, j := child{AMQP: alarmed.URL(), Redis: redisServer().Addr, Queue: testenv.Name(t), Lease: 2 * time.Second}, newJournal(t)
		c.Journal, c.OrderBy, c.Partitions, c.Concurrency, c.Work = j.path, "account", partitions, 1, 20*time.Millisecond
		first := j.start(c)
		s := &stream{random: rand.New(rand.NewPCG(1, 1)), keys: 20, sent: map[string]int{}}
		alarmed.Publish(t, c.Queue, s.next(300)...)
		j.await(100, "effect")
		require.Zero(t, first.Stop())
		alarmed.Ctl("set_vm_memory_high_watermark", "0")
		second := j.start(c)
		testenv.AwaitCount(t, "effects", s.total, func() int { return len(j.ledger()) })
		s.verify(t, j.of("effect"))
		alarmed.Ctl("set_vm_memory_high_watermark", "0.6")
		require.Zero(t, second.Stop())
	}
}
