package faults

import (
	"fmt"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/components/delay"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"

	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

func TestPendingDelaysCostNoMemory(t *testing.T) {
	t.Parallel()
	const batch = 10_000
	batches := 2
	if testenv.Soak {
		batches = 100
	}
	c, j := newChild(t)
	c.WatchMemory = true
	j.start(c)
	tomorrow := amqp.Table{delay.DelayedUntilKey: time.Now().Add(24 * time.Hour).Format(time.RFC3339)}
	var live []int
	for n := range batches {
		reminders := make([]amqp.Publishing, batch)
		for i := range reminders {
			reminders[i] = amqp.Publishing{MessageId: fmt.Sprint(n, "-", i), Headers: tomorrow, Body: make([]byte, 200)}
		}
		broker().Publish(t, c.Queue, reminders...)
		testenv.AwaitCount(t, "waiting messages", (n+1)*batch, func() int { return broker().Depth(t, c.Queue+".dedup.wait.6h0m0s") })
		if n == 0 || n == batches-1 {
			j.await(len(j.of("memory"))+2, "memory")
			samples := j.of("memory")
			bytes, _ := strconv.Atoi(samples[len(samples)-1].id)
			live = append(live, bytes)
		}
	}
	t.Logf("live memory: %d KiB with %d delays, %d KiB with %d", live[0]>>10, batch, live[1]>>10, batches*batch)
	assert.Less(t, slices.Max(live), live[0]+1<<20)
	assert.Empty(t, j.ledger())
}
