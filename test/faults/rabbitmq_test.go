package faults

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/watermilldedup/watermill-dedup/consumer"
	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/redisstore"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

// closeChannels has the broker close every channel, and no connection, by
// feeding each an ack for a message that it never delivered.
func closeChannels(b *testenv.RabbitMQ) {
	b.Ctl("eval", "[rabbit_channel:do(C, {'basic.ack', 1 bsl 40, false}) || C <- rabbit_channel:list_local()].")
}

// These faults touch a whole broker, so they take turns on one of their own.
func TestBrokerFaults(t *testing.T) {
	t.Parallel()
	b := testenv.StartRabbitMQ(t)
	proxy := testenv.StartProxy(t, b.Addr)
	for name, fault := range map[string]func(){
		"restarts":              func() { b.Stop(); b.Start(); b.Kill(); b.Start() },
		"the connection is cut": proxy.Cut,
		"the channel is closed": func() { closeChannels(b) },
	} {
		t.Run(name, func(t *testing.T) {
			release := make(chan struct{})
			s := startService(t, setting{urls: []string{testenv.AMQPURL(proxy.Addr)}, work: func(msg *message.Message) {
				if msg.UUID == "5" { // it outlives its channel, and must ack nothing on the next
					<-release
				}
			}})
			s.under(func() {
				fault()
				testenv.AwaitCount(t, "a reconnect", 1, func() int { return strings.Count(s.Log.String(), "connected to RabbitMQ again") })
				close(release)
			})
			s.verify(false)
		})
	}

	t.Run("a memory alarm does not stop a restarted consumer", func(t *testing.T) {
		c, j := newChild(t)
		c.AMQP = b.URL()
		stuck := c
		stuck.Gate, stuck.Lease = t.TempDir()+"/never", 200*time.Millisecond
		first := j.start(stuck)
		b.Publish(t, c.Queue, testenv.Orders(600, 1)...)
		j.await(64, "waiting")
		first.Kill()
		b.Ctl("set_vm_memory_high_watermark", "0")
		defer b.Ctl("set_vm_memory_high_watermark", "0.6")
		second := j.start(c)
		j.await(600, "effect")
		assert.Len(t, j.ledger(), 600)
		assert.Zero(t, second.Stop())
	})
}

func TestCancelledConsumerSubscribesAgain(t *testing.T) {
	t.Parallel()
	s := startService(t, setting{})
	s.send(5)
	s.Events.Await(t, 10, dedup.Handled, dedup.Duplicate)
	_, err := broker().Channel(t).QueueDelete(s.queue, false, false, false)
	require.NoError(t, err)
	testenv.AwaitCount(t, "a reconnect", 1, func() int { return strings.Count(s.Log.String(), "connected to RabbitMQ again") })
	s.send(5)
	s.verify(false)
}

// Nothing runs while the store is down, so nothing can be to blame.
func TestFlappingLinkDuringAnOutageParksNothing(t *testing.T) {
	t.Parallel()
	link, store := testenv.StartProxy(t, broker().Addr), testenv.StartProxy(t, redisServer().Addr)
	s := startService(t, setting{urls: []string{testenv.AMQPURL(link.Addr)}, client: testenv.RedisClient(t, store.Addr)})
	store.Down.Store(true)
	s.send(1)
	for i := range 8 {
		time.Sleep(500 * time.Millisecond)
		link.Cut()
		testenv.AwaitCount(t, "a reconnect", i+1, func() int { return strings.Count(s.Log.String(), "connected to RabbitMQ again") })
	}
	store.Down.Store(false)
	s.verify(false)
}

// It runs alone, as it counts goroutines.
func TestRepeatedShutdownLeavesNothingBehind(t *testing.T) {
	const orders = 3000
	queue, server := testenv.Name(t), testenv.StartRedis(t)
	broker().Declare(t, queue, testenv.Quorum())
	broker().Publish(t, queue, testenv.Orders(orders, 2)...)
	client := server.Client(t)
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())

	var ledger testenv.Ledger
	dice := rand.New(rand.NewPCG(1, 1))
	for round := 0; ledger.Keys() < orders; round++ {
		guard := testenv.NewGuard(t, redisstore.New(client, redisstore.Config{}), dedup.Config{Namespace: "n"})
		c, err := consumer.New(consumer.Config{URL: broker().URL(), Guard: guard.Guard, RetryDelays: []time.Duration{}})
		require.NoError(t, err)
		c.Handle(queue, func(msg *message.Message) error {
			time.Sleep(10 * time.Millisecond)
			ledger.Add(msg.UUID)
			return msg.Context().Err()
		})
		stop := testenv.Start(t, c)
		ledger.AwaitKeys(t, min(orders, ledger.Keys()+1+dice.IntN(200)))
		require.NoError(t, stop())
		require.NoError(t, guard.Close())

		keys := server.Admin.Keys(t.Context(), "*").Val()
		require.Len(t, keys, ledger.Keys(), fmt.Sprint("round ", round))
		for _, value := range server.Admin.MGet(t.Context(), keys...).Val() {
			require.Equal(t, "7301", value, "a claim was left behind")
		}
	}
	assert.Empty(t, ledger.Doubled())
	assert.Zero(t, broker().Depth(t, queue+".dead"))
}
