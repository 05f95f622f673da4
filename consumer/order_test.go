package consumer_test

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/consumer"
	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

var (
	byAccount = dedup.KeyFromHeader("account")
	// existingQueues have no single active consumer.
	existingQueues = map[string]amqp.Table{"classic": nil, "quorum": testenv.Quorum()}
)

// event returns the nth message of an account.
func event(account string, n int) amqp.Publishing {
	return amqp.Publishing{MessageId: fmt.Sprint(account, "/", n), Headers: amqp.Table{"account": account}, DeliveryMode: amqp.Persistent}
}

// events returns messages from up to but not including to, for each of some accounts.
func events(accounts, from, to int) (messages []amqp.Publishing) {
	for n := from; n < to; n++ {
		for account := range accounts {
			messages = append(messages, event(strconv.Itoa(account), n))
		}
	}
	return messages
}

// sequences is a ledger of the order of effects.
type sequences struct {
	mu        sync.Mutex
	byAccount map[string][]int
	total     int
}

func (s *sequences) effect(msg *message.Message) error {
	account, number, _ := strings.Cut(msg.UUID, "/")
	n, err := strconv.Atoi(number)
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.byAccount == nil {
		s.byAccount = map[string][]int{}
	}
	s.byAccount[account] = append(s.byAccount[account], n)
	s.total++
	return err
}

func (s *sequences) count() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.total
}

func (s *sequences) await(t *testing.T, total int) map[string][]int {
	t.Helper()
	testenv.AwaitCount(t, "effects", total, s.count)
	s.mu.Lock()
	defer s.mu.Unlock()
	return maps.Clone(s.byAccount)
}

// awaitInOrder checks that each account's messages took effect once, in order.
func (s *sequences) awaitInOrder(t *testing.T, accounts, each int) {
	t.Helper()
	want := make([]int, each)
	for n := range want {
		want[n] = n
	}
	for account, got := range s.await(t, accounts*each) {
		require.Equal(t, want, got, "account %s", account)
	}
}

func (r *rig) startQueue(config consumer.Config, queue consumer.Queue, handler message.NoPublishHandlerFunc) (stop func() error) {
	c := r.consumer(config)
	queue.Name = r.queue
	c.HandleQueue(queue, handler)
	return testenv.Start(r.t, c)
}

func (r *rig) consumers(queue string) int {
	state, err := broker().Channel(r.t).QueueDeclarePassive(queue, true, false, false, false, nil)
	require.NoError(r.t, err)
	return state.Consumers
}

func TestKeysRunAtOnceAndEachInOrder(t *testing.T) {
	r, seen := newRig(t, dedup.Config{}), &sequences{}
	var running atomic.Int32
	allRunning := make(chan struct{})
	stop := r.startQueue(consumer.Config{Concurrency: 8}, consumer.Queue{OrderBy: byAccount}, func(msg *message.Message) error {
		if running.Add(1) == 8 {
			close(allRunning)
		}
		<-allRunning
		return seen.effect(msg)
	})
	messages := events(20, 0, 30)
	r.send(slices.Concat(messages, messages[:100])...)
	seen.awaitInOrder(t, 20, 30)
	r.Events.Await(t, 100, dedup.Duplicate)
	require.NoError(t, stop())
	assert.Zero(t, broker().Depth(t, r.queue, r.queue+".dead"))
}

func TestWaitingMessageHoldsOnlyItsKey(t *testing.T) {
	for name, failure := range map[string]error{"retry": errBoom, "Defer": dedup.Defer(errBoom, 50*time.Millisecond)} {
		t.Run(name, func(t *testing.T) {
			r, seen := newRig(t, dedup.Config{}), &sequences{}
			config := consumer.Config{Concurrency: 1, Prefetch: 8, RetryDelays: slices.Repeat(quickly, 1000)}
			r.startQueue(config, consumer.Queue{OrderBy: byAccount}, func(msg *message.Message) error {
				if msg.UUID == "0/0" && seen.count() < 10 {
					return failure
				}
				return seen.effect(msg)
			})
			r.send(events(3, 0, 5)...)
			seen.awaitInOrder(t, 3, 5)
		})
	}
}

func TestKeyGoesOnAfterItsMessageIsParked(t *testing.T) {
	r, seen := newRig(t, dedup.Config{}), &sequences{}
	r.startQueue(consumer.Config{RetryDelays: quickly}, consumer.Queue{OrderBy: byAccount}, func(msg *message.Message) error {
		if msg.UUID == "0/1" {
			return errBoom
		}
		return seen.effect(msg)
	})
	ambiguous := amqp.Publishing{MessageId: "x/0", Headers: amqp.Table{"Account": "1", "ACCOUNT": "2"}}
	r.send(append(events(1, 0, 3), ambiguous, amqp.Publishing{MessageId: "none/0"})...)
	assert.Equal(t, map[string][]int{"0": {0, 2}, "none": {0}}, seen.await(t, 3))
	reasons := map[string]string{}
	for _, parked := range broker().Take(t, r.queue+".dead", 2) {
		reasons[parked.MessageId] = fmt.Sprint(parked.Headers["x-dedup-reason"])
	}
	assert.Contains(t, r.Log.String(), "has no OrderBy key")
	assert.Equal(t, "boom", reasons["0/1"])
	assert.Contains(t, reasons["x/0"], "OrderBy key cannot be read")
}

func TestOrderSurvivesHandOvers(t *testing.T) {
	for kind, args := range existingQueues {
		for name, queue := range map[string]consumer.Queue{"Ordered": {Ordered: true}, "OrderBy": {OrderBy: byAccount, Concurrency: 4}} {
			t.Run(kind+" "+name, func(t *testing.T) {
				r, seen := newRig(t, dedup.Config{}), &sequences{}
				broker().Declare(t, r.queue, args)
				r.send(events(3, 0, 100)...)
				handler := func(msg *message.Message) error {
					time.Sleep(5 * time.Millisecond)
					return seen.effect(msg)
				}
				stop := r.startQueue(consumer.Config{}, queue, handler)
				for range 4 {
					next := r.startQueue(consumer.Config{}, queue, handler)
					assert.LessOrEqual(t, r.consumers(r.queue), 1, "a standby consumes")
					before := seen.count()
					require.NoError(t, stop())
					stop = next
					seen.await(t, min(before+20, 300))
				}
				seen.awaitInOrder(t, 3, 100)
			})
		}
	}
}

func TestSuccessorWaitsForAClaimThatIsStillHeld(t *testing.T) {
	r, seen := newRig(t, dedup.Config{}), &sequences{}
	proxy, running, finish := testenv.StartProxy(t, broker().Addr), make(chan struct{}), make(chan struct{})
	first := r.consumer(consumer.Config{URL: testenv.AMQPURL(proxy.Addr)})
	first.HandleQueue(consumer.Queue{Name: r.queue, OrderBy: byAccount}, func(msg *message.Message) error {
		if msg.UUID == "0/0" {
			close(running)
			<-finish
		}
		return seen.effect(msg)
	})
	testenv.Start(t, first)
	r.startQueue(consumer.Config{}, consumer.Queue{OrderBy: byAccount}, seen.effect)
	r.send(events(1, 0, 3)...)
	<-running
	require.NoError(t, first.Pause(r.queue))
	proxy.Cut()
	r.Events.Await(t, 2, dedup.Deferred)
	assert.Zero(t, seen.count())
	close(finish)
	seen.awaitInOrder(t, 1, 3)
}

func TestLostConnectionsDuringOneHandlerLoseNothing(t *testing.T) {
	r, seen := newRig(t, dedup.Config{}), &sequences{}
	const limit = 5
	broker().Declare(t, r.queue, amqp.Table{"x-queue-type": "quorum", "x-delivery-limit": limit})
	proxy, finish := testenv.StartProxy(t, broker().Addr), make(chan struct{})
	r.start(consumer.Config{URL: testenv.AMQPURL(proxy.Addr), Ordered: true}, func(msg *message.Message) error {
		r.tries.Add(msg.UUID)
		<-finish
		return seen.effect(msg)
	})
	r.send(events(1, 0, 3)...)
	r.tries.AwaitKeys(t, 1)
	for cuts := range limit + 2 {
		testenv.AwaitCount(t, "sessions", cuts+1, func() int { return strings.Count(r.Log.String(), "now the active one") })
		proxy.Cut()
	}
	r.send(event("0", 3))
	var parked []string
	for _, d := range broker().Take(t, r.queue+".dead", 3) {
		assert.Contains(t, d.Headers["x-dedup-reason"], "delivery limit")
		parked = append(parked, d.MessageId)
	}
	assert.Equal(t, []string{"0/0", "0/1", "0/2"}, parked)
	assert.Equal(t, 1, r.tries.Keys(), "a message started beside the one that still runs")
	close(finish)
	assert.Equal(t, []int{0, 3}, seen.await(t, 2)["0"])
}

func TestOrderedReplicaFirstWaitsForOtherConsumers(t *testing.T) {
	r, seen := newRig(t, dedup.Config{}), &sequences{}
	stopOld := r.start(consumer.Config{}, r.effect)
	c := r.consumer(consumer.Config{})
	c.HandleQueue(consumer.Queue{Name: r.queue, OrderBy: byAccount}, seen.effect)
	testenv.Start(t, c)
	require.NoError(t, c.Health(), "the deploy would never go on")
	assert.NotContains(t, r.Log.String(), "now the active one")
	require.NoError(t, stopOld())
	r.send(events(2, 0, 10)...)
	seen.awaitInOrder(t, 2, 10)
}

func TestMistakesInOrderSettings(t *testing.T) {
	r := newRig(t, dedup.Config{})
	for want, queue := range map[string]consumer.Queue{
		"both Ordered and OrderBy": {Ordered: true, OrderBy: byAccount},
		"needs OrderBy":            {Partitions: 4},
		"up to 64":                 {OrderBy: byAccount, Partitions: 1 << 40},
		"consumer timeout":         {OrderBy: byAccount, RetryDelays: []time.Duration{time.Hour}},
	} {
		c := r.consumer(consumer.Config{})
		queue.Name = r.queue
		c.HandleQueue(queue, r.effect)
		require.ErrorContains(t, c.Run(t.Context()), want)
	}
}
