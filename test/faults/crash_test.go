package faults

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

var poison = amqp.Publishing{MessageId: "poison"}

func TestTwoProcessesWithBackToBackDuplicates(t *testing.T) {
	t.Parallel()
	c, j := newChild(t)
	c.Work, c.Lease = 5*time.Millisecond, 0
	j.start(c)
	j.start(c)
	broker().Publish(t, c.Queue, testenv.Orders(1000, 2)...)
	j.await(2000, "settled")
	assert.Len(t, j.ledger(), 1000, "lost")
	assert.Len(t, j.of("effect"), 1000, "doubled")
	first := j.of("effect")[0].pid
	assert.True(t, slices.ContainsFunc(j.of("effect"), func(e entry) bool { return e.pid != first }), "both took part")
}

func TestKillAtEachPoint(t *testing.T) {
	for _, test := range []struct {
		point            string
		effects, outputs int
	}{
		{"before the claim", 1, 0},
		{"before the effect", 1, 0},
		{"after the effect", 2, 0}, // the one window in which a handler runs again
		{"after completion", 1, 0},
		{"after completion", 1, 1}, // with its outputs stored, and not yet published
		{"after publishing", 1, 2},
	} {
		t.Run(fmt.Sprint(test.point, " ", test.outputs), func(t *testing.T) {
			t.Parallel()
			c, j := newChild(t)
			c.DieAt, c.Outputs = test.point, test.outputs > 0
			broker().Declare(t, c.Queue+"_out", nil)
			victim := j.start(c)
			broker().Publish(t, c.Queue, poison)
			require.Equal(t, -1, victim.Wait(time.Minute))

			settled := len(j.of("settled"))
			c.DieAt = ""
			successor := j.start(c)
			j.await(settled+1, "settled")
			broker().Publish(t, c.Queue, poison)
			j.await(settled+2, "settled")
			require.Zero(t, successor.Stop())

			assert.Equal(t, test.effects, j.ledger()["poison"])
			outputs := broker().Take(t, c.Queue+"_out", test.outputs)
			for _, output := range outputs {
				assert.Equal(t, outputs[0].MessageId, output.MessageId)
			}
			assert.Zero(t, broker().Depth(t, c.Queue, c.Queue+"_out", c.Queue+".dead"))
		})
	}
}

// The queue allows two returns and the consumers no retries, so waiting must
// spend neither. It runs alone, as it measures gaps.
func TestSurvivorKeepsFlowing(t *testing.T) {
	c, j := newChild(t)
	c.Lease = 5 * time.Second
	broker().Declare(t, c.Queue, amqp.Table{"x-queue-type": "quorum", "x-delivery-limit": 2})
	stuck := c
	stuck.Gate = filepath.Join(t.TempDir(), "never")
	victim := j.start(stuck)
	broker().Publish(t, c.Queue, testenv.Orders(256, 1)...)
	j.await(64, "waiting")
	j.start(c)

	victim.Kill()
	killed, ch, sent := time.Now(), broker().Channel(t), 256
	for ; len(j.ledger()) < sent-20 || time.Since(killed) < c.Lease; sent++ {
		require.Less(t, time.Since(killed), c.Lease+4*time.Second, "the dead claims have not been taken over")
		require.NoError(t, ch.Publish("", c.Queue, false, false, amqp.Publishing{MessageId: fmt.Sprint(sent)}))
		time.Sleep(20 * time.Millisecond)
	}
	j.await(sent, "effect")

	last, stall := killed, time.Duration(0)
	for _, e := range j.of("effect") {
		stall, last = max(stall, e.at.Sub(last)), e.at
	}
	t.Logf("longest stall %v; all taken over %v after the kill, with a lease of %v", stall, last.Sub(killed), c.Lease)
	assert.Less(t, stall, 2*time.Second)
	assert.Len(t, j.ledger(), sent)
	assert.Zero(t, broker().Depth(t, c.Queue+".dead"))
}

func TestPausedOwnerDoesNotHarmItsSuccessor(t *testing.T) {
	t.Parallel()
	c, j := newChild(t)
	c.Lease = 3 * time.Second
	open := func(gate string) { require.NoError(t, os.WriteFile(gate, nil, 0o600)) }
	first, second := c, c
	first.Gate, second.Gate = filepath.Join(t.TempDir(), "first"), filepath.Join(t.TempDir(), "second")
	paused := j.start(first)
	broker().Publish(t, c.Queue, testenv.Orders(1, 1)...)
	j.await(1, "waiting")
	paused.Signal(syscall.SIGSTOP)
	successor := j.start(second)

	// The broker still deals to the paused process, and takes its turns at random.
	testenv.AwaitCount(t, "the successor's claim", 2, func() int {
		broker().Publish(t, c.Queue, testenv.Orders(1, 1)...)
		return len(j.of("waiting"))
	})
	key := "dedup:faults:" + c.Queue + ":0"
	claim := redisServer().Admin.Get(t.Context(), key).Val()
	paused.Signal(syscall.SIGCONT)
	j.await(1, "lease_lost")
	open(first.Gate)
	require.Zero(t, paused.Stop())
	assert.Equal(t, claim, redisServer().Admin.Get(t.Context(), key).Val())

	open(second.Gate)
	j.await(2, "settled")
	require.Len(t, j.of("effect"), 1)
	assert.Equal(t, successor.PID(), j.of("effect")[0].pid)
	assert.Empty(t, j.of("dead_lettered"))
}

// revive restarts p whenever it dies, until done.
func revive(t *testing.T, p *testenv.Process, done func() bool) {
	for deadline := time.Now().Add(3 * time.Minute); !done(); time.Sleep(20 * time.Millisecond) {
		require.True(t, time.Now().Before(deadline))
		if !p.Running() {
			p.Start()
		}
	}
}

func TestMessageThatAlwaysCrashesIsParked(t *testing.T) {
	for name, args := range map[string]amqp.Table{"classic": nil, "quorum with no dead-letter exchange": testenv.Quorum()} {
		for _, ordered := range []bool{false, true} {
			t.Run(fmt.Sprint(name, ", ordered ", ordered), func(t *testing.T) {
				t.Parallel()
				c, j := newChild(t)
				c.DieAt, c.Ordered, c.Work = "before the claim", ordered, 20*time.Millisecond
				if !ordered {
					c.DieAt = "before the effect"
				}
				c.Lease = time.Second
				broker().Declare(t, c.Queue, args)
				broker().Publish(t, c.Queue, slices.Insert(testenv.Orders(30, 1), 3, poison)...)
				revive(t, j.spawn(c), func() bool { return len(j.of("dead_lettered")) > 0 && len(j.ledger()) == 30 })

				dead := broker().Take(t, c.Queue+".dead", 1)[0]
				assert.Equal(t, "poison", dead.MessageId)
				assert.Contains(t, dead.Headers["x-dedup-reason"], "crashed")
				for _, parked := range j.of("dead_lettered") {
					assert.Equal(t, "poison", parked.id)
				}
			})
		}
	}
}

// As after a bad deploy: each start meets a new message that kills it at once.
func TestCrashLoopLosesNothing(t *testing.T) {
	t.Parallel()
	c, j := newChild(t)
	broker().Declare(t, c.Queue, amqp.Table{"x-queue-type": "quorum", "x-delivery-limit": 3})
	c.DieAt = "before the claim"
	p := j.start(c)
	const crashes = 8
	for i := range crashes {
		broker().Publish(t, c.Queue, amqp.Publishing{MessageId: fmt.Sprint("poison", i)})
		if i > 0 {
			p.Start()
		}
		p.Wait(time.Minute)
	}
	c.DieAt = ""
	j.start(c)
	testenv.AwaitCount(t, "messages handled or parked", crashes, func() int {
		for _, dead := range broker().Take(t, c.Queue+".dead", broker().Depth(t, c.Queue+".dead")) {
			j.effects[dead.MessageId]++
		}
		return len(j.ledger())
	})
}
