package faults

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

// stream makes numbered messages for many keys, one of which is hot, and repeats some.
type stream struct {
	random *rand.Rand
	keys   int
	sent   map[string]int // by key
	total  int
}

func (s *stream) next(n int) (messages []amqp.Publishing) {
	for range n {
		key := "hot"
		if s.random.IntN(20) > 0 {
			key = strconv.Itoa(s.random.IntN(s.keys))
		}
		messages = append(messages, amqp.Publishing{
			MessageId: fmt.Sprint(key, "/", s.sent[key]), Headers: amqp.Table{"account": key}, DeliveryMode: amqp.Persistent,
		})
		s.sent[key]++
		s.total++
		if s.random.IntN(10) == 0 {
			messages = append(messages, messages[s.random.IntN(len(messages))])
		}
	}
	return messages
}

// verify checks each key's sequence, and returns how many effects were repeated at once.
func (s *stream) verify(t *testing.T, effects []entry) (repeats int) {
	byKey := map[string][]entry{}
	for _, e := range effects {
		key, _, _ := strings.Cut(e.id, "/")
		byKey[key] = append(byKey[key], e)
	}
	for key, count := range s.sent {
		distinct := slices.CompactFunc(slices.Clone(byKey[key]), func(a, b entry) bool { return a.id == b.id })
		repeats += len(byKey[key]) - len(distinct)
		for n, e := range distinct {
			require.Equal(t, fmt.Sprint(key, "/", n), e.id, "around it: %v", distinct[max(n-3, 0):min(n+4, len(distinct))])
		}
		require.Len(t, distinct, count, key)
	}
	return repeats
}

func TestOrderHoldsThroughFaults(t *testing.T) {
	const replicas, concurrency = 3, 8
	rounds := 1
	if testenv.Soak {
		rounds = 8
	}
	for name, test := range map[string]struct {
		existing   amqp.Table
		keys       int
		partitions int
	}{
		"an existing classic queue": {existing: amqp.Table{}, keys: 2000},
		"an existing quorum queue":  {existing: amqp.Table{"x-queue-type": "quorum", "x-delivery-limit": 100}, keys: 50},
		"partitions":                {keys: 2000, partitions: 16},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c, j := newChild(t)
			broker().DeleteAtEnd(t, c.Queue, test.partitions)
			if test.existing != nil {
				broker().Declare(t, c.Queue, test.existing)
			}
			store, proxy := testenv.StartRedis(t), testenv.StartProxy(t, broker().Addr)
			c.Redis, c.AMQP = store.Addr, testenv.AMQPURL(proxy.Addr)
			c.OrderBy, c.Partitions, c.Concurrency, c.FailEvery, c.Work = "account", test.partitions, concurrency, 25, 5*time.Millisecond
			byPID := map[int]*testenv.Process{}
			add := func() {
				p := j.start(c)
				byPID[p.PID()] = p
			}
			for range replicas {
				add()
			}
			// busiest removes a replica that is at work.
			busiest := func() (p *testenv.Process) {
				testenv.Await(t, time.Minute, "an effect in a live replica", func() error {
					effects := j.of("effect")
					pid := effects[len(effects)-1].pid
					if p = byPID[pid]; p == nil {
						return fmt.Errorf("the last was in %d", pid)
					}
					delete(byPID, pid)
					return nil
				})
				return p
			}
			interruptions := 0
			kill := func() {
				busiest().Kill()
				interruptions++
				add()
			}
			replace := func() {
				p := busiest()
				add()
				require.Zero(t, p.Stop())
			}
			storeOutage := func() {
				store.Signal(syscall.SIGSTOP)
				time.Sleep(c.Lease + time.Second)
				store.Signal(syscall.SIGCONT)
				interruptions += replicas
			}

			s := &stream{random: rand.New(rand.NewPCG(1, uint64(test.keys))), keys: test.keys, sent: map[string]int{}}
			faults := slices.Repeat([]func(){kill, kill, replace, replace, replace, proxy.Cut, proxy.Cut, storeOutage}, rounds)
			s.random.Shuffle(len(faults), func(a, b int) { faults[a], faults[b] = faults[b], faults[a] })
			for _, fault := range faults {
				before := s.total
				broker().Publish(t, c.Queue, s.next(600)...)
				testenv.AwaitCount(t, "effects", before+1, func() int { return len(j.ledger()) })
				fault()
			}
			testenv.AwaitCount(t, "effects", s.total, func() int { return len(j.ledger()) + len(j.of("dead_lettered")) })
			require.Empty(t, j.of("dead_lettered"))
			repeats := s.verify(t, j.of("effect"))
			assert.LessOrEqual(t, repeats, interruptions*concurrency, "only a handler that a kill or a lost lease interrupted may run again")
			t.Logf("%d messages of %d keys, %d of them hot; %d repeated", s.total, len(s.sent), s.sent["hot"], repeats)
		})
	}
}

// The other keys' messages are in hand at each crash, and some have started.
func TestMessageThatCrashesAnOrderedQueueIsParkedAlone(t *testing.T) {
	t.Parallel()
	c, j := newChild(t)
	c.OrderBy, c.DieAt, c.Work, c.Lease = "account", "before the claim", 100*time.Millisecond, time.Second
	broker().Declare(t, c.Queue, testenv.Quorum())
	s := &stream{random: rand.New(rand.NewPCG(1, 1)), keys: 10, sent: map[string]int{}}
	broker().Publish(t, c.Queue, slices.Insert(s.next(30), 5, poison)...)
	revive(t, j.spawn(c), func() bool {
		return len(j.of("dead_lettered")) > 0 && len(j.ledger())+len(j.of("dead_lettered")) > s.total
	})
	require.Len(t, j.of("dead_lettered"), 1)
	assert.Equal(t, "poison", j.of("dead_lettered")[0].id)
	s.verify(t, j.of("effect"))
}
