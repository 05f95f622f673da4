package faults

import (
	"bytes"
	"fmt"
	"path/filepath"
	"strconv"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

// As when the program's HTTP port is taken. The queue drops a message at its 21st return.
func TestProcessThatEndsJustAfterReadyLosesNothing(t *testing.T) {
	t.Parallel()
	c, j := newChild(t)
	broker().Declare(t, c.Queue, amqp.Table{"x-queue-type": "quorum", "x-delivery-limit": 20})
	broker().Publish(t, c.Queue, testenv.Orders(1000, 1)...)
	failing := c
	failing.ExitAtReady, failing.Gate = true, filepath.Join(t.TempDir(), "never")
	p := j.spawn(failing)
	for range 44 {
		p.Wait(time.Minute)
		p.Start()
	}
	p.Wait(time.Minute)
	require.Len(t, j.of("ready"), 45)

	j.start(c)
	testenv.Await(t, 40*time.Second, "every message", func() error {
		if n := len(j.ledger()); n < 1000 {
			return fmt.Errorf("%d are missing", 1000-n)
		}
		return nil
	})
	assert.Empty(t, j.of("dead_lettered"))
}

func TestLargeMessagesStayWithinMemory(t *testing.T) {
	for name, warmUp := range map[string]int{"from the start": 0, "after small ones have widened the window": 3000} {
		t.Run(name, func(t *testing.T) {
			c, j := newChild(t)
			c.WatchHeap, c.WorkPerMiB, c.Lease = true, 400*time.Millisecond, 0
			broker().Declare(t, c.Queue, testenv.Quorum())
			orders, body := testenv.Orders(warmUp+300, 1), bytes.Repeat([]byte("x"), 1536<<10)
			for i := range orders[warmUp:] {
				orders[warmUp+i].Body = body
			}
			broker().Publish(t, c.Queue, orders...)
			p := j.start(c)
			j.await(len(orders), "effect")
			require.Zero(t, p.Stop())

			peaks := j.of("heap")
			peak, _ := strconv.Atoi(peaks[len(peaks)-1].id)
			t.Logf("the heap peaked at %d MiB", peak>>20)
			assert.Less(t, peak, 224<<20)
			assert.Len(t, j.ledger(), len(orders))
		})
	}
}

func TestSecondReplicaGetsAShareOfASmallBacklog(t *testing.T) {
	t.Parallel()
	c, j := newChild(t)
	c.Work, c.Lease = 3*time.Second, 0
	broker().Declare(t, c.Queue, testenv.Quorum())
	broker().Publish(t, c.Queue, testenv.Orders(250, 1)...)
	j.start(c)
	time.Sleep(time.Second)
	second := j.start(c)
	j.await(250, "effect")
	share := 0
	for _, e := range j.of("effect") {
		if e.pid == second.PID() {
			share++
		}
	}
	assert.GreaterOrEqual(t, share, 50)
}

// One at a time, the rest would take many minutes.
func TestRestartsLeaveNoMessageRunningAlone(t *testing.T) {
	for name, end := range map[string]func(*testing.T, *testenv.Process){
		"graceful": func(t *testing.T, p *testenv.Process) { require.Zero(t, p.Stop()) },
		"killed":   func(_ *testing.T, p *testenv.Process) { p.Kill() },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c, j := newChild(t)
			c.Work = 2 * time.Second
			broker().Declare(t, c.Queue, testenv.Quorum())
			broker().Publish(t, c.Queue, testenv.Orders(700, 1)...)
			for range 4 {
				p := j.start(c)
				time.Sleep(time.Second)
				end(t, p)
				if name == "graceful" {
					assert.Zero(t, broker().Depth(t, c.Queue+".dedup.suspect"))
				}
			}
			j.start(c)
			testenv.Await(t, time.Minute, "every message", func() error {
				if n := len(j.ledger()); n < 700 {
					return fmt.Errorf("%d are left", 700-n)
				}
				return nil
			})
			assert.Empty(t, j.of("dead_lettered"))
		})
	}
}
