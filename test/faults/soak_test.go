package faults

import (
	"bytes"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/publisher"
)

// awaitDrained waits until a queue and its retry queues have stayed empty for
// longer than a message is deferred.
func awaitDrained(t *testing.T, b *testenv.RabbitMQ, queue string, moreWaits ...time.Duration) {
	q, since := rabbit.Queues(queue), time.Now()
	queues := []string{queue, q.Due(), q.Suspect(), q.Delay(time.Second)}
	for _, wait := range moreWaits {
		queues = append(queues, q.Delay(wait))
	}
	testenv.Await(t, 10*time.Minute, "empty queues", func() error {
		depth := b.Depth(t, queues...)
		if depth > 0 {
			since = time.Now()
		}
		if time.Since(since) < 1500*time.Millisecond {
			return fmt.Errorf("%d messages are left", depth)
		}
		return nil
	})
}

// soak is three consumer processes and everything that can fail around them.
type soak struct {
	t               *testing.T
	dice            *rand.Rand
	journal         *journal
	broker          *testenv.RabbitMQ
	redis           *testenv.Redis
	link, redisLink *testenv.Proxy
	children        []*testenv.Process // the first is never killed, so that a leak would show in it

	child     child
	publisher *publisher.Publisher
	orders    int

	timeline []entry
	killed   map[int]bool
	stalls   [][2]time.Time // in which a lease could not be kept
}

const soakLease = 3 * time.Second

func (s *soak) stall(begin, end func(), length time.Duration) {
	start := time.Now()
	begin()
	time.Sleep(length)
	end()
	s.stalls = append(s.stalls, [2]time.Time{start, time.Now()})
}

func (s *soak) faults() map[string]func() {
	victim := func() *testenv.Process { return s.children[1+s.dice.IntN(2)] }
	signal := func(p *testenv.Process, signal syscall.Signal) func() { return func() { p.Signal(signal) } }
	maxmemory := func(limit string) func() {
		return func() { require.NoError(s.t, s.redis.Admin.ConfigSet(s.t.Context(), "maxmemory", limit).Err()) }
	}
	faults := map[string]func(){
		"kill -9": func() {
			p := victim()
			s.killed[p.PID()] = true
			p.Kill()
			s.restart(p)
		},
		"shutdown": func() {
			p := victim()
			assert.Zero(s.t, p.Stop())
			s.restart(p)
		},
		"a rolling restart": func() {
			for _, p := range s.children[1:] {
				assert.Zero(s.t, p.Stop())
				s.restart(p)
			}
		},
		"exits at start-up": func() {
			failing := s.child
			failing.ExitAtReady = true
			p := s.journal.spawn(failing)
			for i := range 3 {
				if i > 0 {
					p.Start()
				}
				s.killed[p.PID()] = true
				p.Wait(time.Minute)
			}
		},
		"a dependency is down": func() {
			require.NoError(s.t, os.WriteFile(s.child.Outage, nil, 0o600))
			assert.NoError(s.t, s.publisher.Publish(s.child.Queue, s.batch(500)...))
			time.Sleep(3 * time.Second) // The retries last for 1.7 s.
			require.NoError(s.t, os.Remove(s.child.Outage))
		},
		"Redis restarts":         func() { s.stall(s.redis.Kill, s.redis.Start, 0) },
		"Redis forgets scripts":  func() { require.NoError(s.t, s.redis.Admin.ScriptFlush(s.t.Context()).Err()) },
		"Redis is out of memory": func() { s.stall(maxmemory("1"), maxmemory("0"), 500*time.Millisecond) },
		"a Redis reply is lost":  func() { s.redisLink.LoseReply(func([]byte) bool { return true }) },
		"AMQP links are cut":     s.link.Cut,
		"a confirm is lost": func() {
			s.link.LoseReply(func(request []byte) bool { return bytes.Contains(request, []byte("order")) })
		},
	}
	if testenv.Soak {
		alarm := func(level string) func() { return func() { s.broker.Ctl("set_vm_memory_high_watermark", level) } }
		maps.Copy(faults, map[string]func(){
			"a pause past the lease": func() {
				p := s.children[s.dice.IntN(3)]
				s.stall(signal(p, syscall.SIGSTOP), signal(p, syscall.SIGCONT), soakLease+time.Second)
			},
			"Redis is down past the lease": func() { s.stall(s.redis.Kill, s.redis.Start, soakLease+time.Second) },
			"Redis hangs": func() {
				s.stall(signal(s.redis.Process, syscall.SIGSTOP), signal(s.redis.Process, syscall.SIGCONT), 2*time.Second)
			},
			"RabbitMQ restarts":   func() { s.broker.Kill(); s.broker.Start() },
			"channels are closed": func() { closeChannels(s.broker) },
			"a memory alarm":      func() { alarm("0")(); alarm("0.6")() },
		})
	}
	return faults
}

func (s *soak) restart(p *testenv.Process) {
	ready := len(s.journal.of("ready"))
	p.Start()
	s.journal.await(ready+1, "ready")
}

// Most messages are small, some are not, and a few are very large.
var bodies = map[int][]byte{1: []byte("order"), 100: bytes.Repeat([]byte("order"), 4000), 4000: bytes.Repeat([]byte("order"), 300_000)}

// batch returns n messages, a fifth of them duplicates.
func (s *soak) batch(n int) []*message.Message {
	batch := make([]*message.Message, n)
	for i := range batch {
		id := s.orders
		if i%5 < 4 {
			s.orders++
		} else { // a duplicate: of the last order, a recent one, or any
			id -= 1 + s.dice.IntN(min(s.orders, []int{1, 1000, s.orders}[s.dice.IntN(3)]))
		}
		every := 1
		for n := range bodies {
			if id%n == 0 {
				every = max(every, n)
			}
		}
		batch[i] = message.NewMessage(strconv.Itoa(id), bodies[every])
	}
	return batch
}

func TestSoak(t *testing.T) {
	t.Run("our own queue", func(t *testing.T) { runSoak(t, nil) })
	t.Run("no dead-letter exchange", func(t *testing.T) { runSoak(t, testenv.Quorum()) })
}

func runSoak(t *testing.T, existing amqp.Table) {
	messages, rounds, b := 11_000, 11, (*testenv.RabbitMQ)(nil)
	if testenv.Soak {
		messages, rounds, b = 1_000_000, 125, testenv.StartRabbitMQ(t)
	} else {
		b = broker()
	}
	s := &soak{t: t, dice: rand.New(rand.NewPCG(1, uint64(1+len(existing)))), journal: newJournal(t), broker: b, redis: startDurableRedis(t), killed: map[int]bool{}}
	s.link, s.redisLink = testenv.StartProxy(t, b.Addr), testenv.StartProxy(t, s.redis.Addr)
	c := child{
		AMQP: testenv.AMQPURL(s.link.Addr), Redis: s.redisLink.Addr, Queue: testenv.Name(t), Journal: s.journal.path,
		Lease: soakLease, Work: time.Millisecond, Outage: filepath.Join(t.TempDir(), "outage"),
	}
	if existing != nil {
		b.Declare(t, c.Queue, existing)
	}
	for i := range 3 {
		c.WatchMemory = i == 0
		c.FillPools = c.WatchMemory
		s.children = append(s.children, s.journal.start(c))
	}
	p, err := publisher.New(publisher.Config{URL: c.AMQP, Timeout: 5 * time.Minute})
	require.NoError(t, err)
	defer p.Close()
	s.child, s.publisher = c, p

	faults, struck := s.faults(), map[string]int{}
	var deck []string // shuffled, so that each fault comes as often as any other
	for range rounds {
		before := s.orders
		batch := s.batch(messages / rounds)
		var sending sync.WaitGroup
		sending.Go(func() { assert.NoError(t, p.Publish(c.Queue, batch...)) })
		testenv.AwaitCount(t, "progress", before+1+s.dice.IntN((s.orders-before)/2), func() int { return len(s.journal.ledger()) })

		if len(deck) == 0 {
			deck = slices.Sorted(maps.Keys(faults))
			s.dice.Shuffle(len(deck), func(i, j int) { deck[i], deck[j] = deck[j], deck[i] })
		}
		s.timeline = append(s.timeline, entry{id: deck[0], at: time.Now()})
		faults[deck[0]]()
		struck[deck[0]]++
		deck = deck[1:]
		sending.Wait()
	}

	orders := s.orders
	testenv.AwaitCount(t, "every order", orders, func() int { return len(s.journal.ledger()) })
	awaitDrained(t, b, c.Queue, quickRetries...)
	for _, child := range s.children {
		assert.Zero(t, child.Stop())
	}
	assert.Zero(t, b.Depth(t, c.Queue+".dead"), "healthy messages were parked")
	assert.Empty(t, s.journal.of("blamed"), "healthy messages spent an attempt")
	t.Logf("%d messages, %d orders, %d lost; %d faults: %v", messages, orders, orders-len(s.journal.ledger()), rounds, struck)
	t.Logf("second runs, by cause: %v", s.explainSecondRuns())
	if testenv.Soak {
		s.checkMemory()
	}
}

// explainSecondRuns fails the test for any run of a handler whose predecessor
// does not fall in a window that docs/guarantees.md names.
func (s *soak) explainSecondRuns() map[string]int {
	repeated := func(kind string) map[string][]entry {
		byID := map[string][]entry{}
		for _, e := range s.journal.of(kind) {
			if s.journal.effects[e.id] > 1 {
				byID[e.id] = append(byID[e.id], e)
			}
		}
		return byID
	}
	settled, unrecorded, leaseLost, causes := repeated("settled"), repeated("unrecorded"), repeated("lease_lost"), map[string]int{}
	for id, runs := range repeated("effect") {
		for i, run := range runs[:len(runs)-1] {
			after := func(e entry) bool { return e.pid == run.pid && !e.at.Before(run.at) }
			sameProcess := func(e entry) bool { return e.pid == run.pid || e.pid == runs[i+1].pid }
			inStall := slices.ContainsFunc(s.stalls, func(stall [2]time.Time) bool {
				return run.at.After(stall[0].Add(-soakLease)) && run.at.Before(stall[1].Add(soakLease))
			})
			switch {
			case s.killed[run.pid] && !slices.ContainsFunc(settled[id], after):
				causes["killed between effect and completion"]++
			case inStall && slices.ContainsFunc(unrecorded[id], after):
				causes["completion not stored within the lease"]++
			case inStall && slices.ContainsFunc(leaseLost[id], sameProcess):
				causes["paused or cut off past the lease"]++
			default:
				s.t.Errorf("order %s ran again for no documented reason: runs %v, settled %v, unrecorded %v, lease lost %v", id, runs, settled[id], unrecorded[id], leaseLost[id])
			}
		}
	}
	if s.t.Failed() {
		s.t.Log("the faults were:", s.timeline)
	}
	return causes
}

func (s *soak) checkMemory() {
	var samples []int
	for _, e := range s.journal.of("memory") {
		bytes, _ := strconv.Atoi(e.id)
		samples = append(samples, bytes)
	}
	median := func(part []int) int { return slices.Sorted(slices.Values(part))[len(part)/2] }
	quarter := len(samples) / 4
	early, late := median(samples[quarter/4:quarter]), median(samples[3*quarter:])
	s.t.Logf("live memory of the process that was never killed: median %d KiB early, %d KiB late, peak %d KiB", early>>10, late>>10, slices.Max(samples)>>10)
	assert.Less(s.t, late, early+2<<20)
}
