//go:build soak

package main

import (
	"bytes"
	"fmt"
	"os"
	"regexp"
	"strconv"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// measure runs a dead command, logs its time, and returns its output and its peak memory in MiB.
// It reads that from /proc, as a child's rusage starts from its parent's peak.
func (r deadRig) measure(command string, args ...string) (string, int) {
	var out bytes.Buffer
	cmd, started := r.command(command, args...), time.Now()
	cmd.Stdout = &out
	require.NoError(r.t, cmd.Start())
	ended := make(chan error, 1)
	go func() { ended <- cmd.Wait() }()
	highWater, peak := regexp.MustCompile(`VmHWM:\s+(\d+)`), 0
	for {
		status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", cmd.Process.Pid))
		if match := highWater.FindSubmatch(status); match != nil {
			peak, _ = strconv.Atoi(string(match[1]))
		}
		select {
		case err := <-ended:
			require.NoError(r.t, err)
			r.t.Logf("%s: %v, %d MiB", command, time.Since(started).Round(10*time.Millisecond), peak>>10)
			return out.String(), peak >> 10
		case <-time.After(20 * time.Millisecond):
		}
	}
}

func TestFiftyThousandParkedMessages(t *testing.T) {
	r := newDeadRig(t).declare(nil)
	const total = 50_000
	messages := make([]amqp.Publishing, total)
	for i := range messages {
		d := amqp.Delivery{MessageId: fmt.Sprint("order-", i), Exchange: "shop", RoutingKey: "order.paid", Body: make([]byte, 1<<10)}
		messages[i] = parkedCopy(d, fmt.Sprintf("%s for order %d", []string{"timeout", "no account", "bad currency"}[i%3], i), night)
	}
	broker().Publish(t, r.dead, messages...)

	out, peak := r.measure("summary")
	assert.Regexp(t, `\n16667 .*\n16667 .*\n16666 .*\n$`, out)
	assert.Less(t, peak, 48, "the bodies alone have 49 MiB")
	out, peak = r.measure("replay", "--all")
	assert.Equal(t, "replayed  50000\n", out)
	assert.Less(t, peak, 64)
	assert.Equal(t, []int{total, 0}, []int{broker().Depth(t, r.queue), broker().Depth(t, r.dead)})
}
