package examples

import (
	"encoding/json"
	"net"
	"os/exec"
	"regexp"
	"strings"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

var (
	broker = testenv.Shared(testenv.StartRabbitMQ)
	demo   = testenv.Shared(func(t testenv.TB) string { return testenv.Build(t, "./examples/demo") })
)

// output runs a program in the repository's top folder.
func output(t *testing.T, program string, args ...string) string {
	t.Helper()
	var stderr strings.Builder
	cmd := exec.CommandContext(t.Context(), program, args...)
	cmd.Dir, cmd.Stderr = testenv.Root(), &stderr
	out, err := cmd.Output()
	require.NoError(t, err, "%s%s", out, &stderr)
	return string(out)
}

func assertDemoTable(t *testing.T, out string) {
	t.Helper()
	assert.Contains(t, regexp.MustCompile(`\s+`).ReplaceAllString(out, " "), "handled skipped retried lost doubled "+
		"no dedup 2000 0 100 0 1000 Watermill's Deduplicator 900 1100 100 100 0 watermill-dedup 1000 1000 100 0 0")
}

func TestDemo(t *testing.T) {
	t.Parallel()
	assertDemoTable(t, output(t, "make", "demo"))
}

func TestRouter(t *testing.T) {
	t.Parallel()
	assert.Equal(t, "charged order-1\ncharged order-2\n", output(t, "go", "run", "./examples/router"))
}

func TestPublisherAndConsumer(t *testing.T) {
	t.Parallel()
	broker().Declare(t, "orders", nil)
	publisher := testenv.Build(t, "./examples/publisher")
	for _, order := range []string{"1", "1", "2"} {
		output(t, publisher, "-amqp", broker().URL(), "-order", order)
	}
	consumer := testenv.Run(t, &testenv.Process{
		Path: testenv.Build(t, "./examples/consumer"), Args: []string{"-amqp", broker().URL(), "-redis", testenv.StartRedis(t).Addr},
	})
	testenv.AwaitCount(t, "charges", 2, func() int { return strings.Count(consumer.Output(), "charged") })
	assert.Zero(t, consumer.Stop())
	assert.Equal(t, 1, strings.Count(consumer.Output(), `charged "1"`))
}

func TestOrder(t *testing.T) {
	t.Parallel()
	broker().Declare(t, "ledger", nil)
	broker().DeleteAtEnd(t, "ledger")
	const entries = 50
	var want strings.Builder
	for _, entry := range testenv.Orders(entries, 1) {
		entry.Headers, entry.Body = amqp.Table{"account": "42"}, []byte(entry.MessageId)
		broker().Publish(t, "ledger", entry)
		want.WriteString("account 42: " + entry.MessageId + "\n")
	}
	consumer := testenv.Run(t, &testenv.Process{Path: testenv.Build(t, "./examples/order"), Env: []string{"AMQP_URL=" + broker().URL()}})
	testenv.AwaitCount(t, "entries", entries, func() int { return strings.Count(consumer.Output(), "account 42") })
	assert.Zero(t, consumer.Stop())
	assert.Equal(t, want.String(), strings.Join(regexp.MustCompile(`account 42.*\n`).FindAllString(consumer.Output(), -1), ""))
}

func TestTyped(t *testing.T) {
	t.Parallel()
	assert.Equal(t, "charged 1200\n"+
		"the payload cannot be decoded as main.orderPlaced: a JSON string does not fit int in the field \"Cents\"\n",
		output(t, "go", "run", "./examples/typed"))
}

func TestDefinitions(t *testing.T) {
	t.Parallel()
	var definitions struct{ Queues []struct{ Name string } }
	require.NoError(t, json.Unmarshal([]byte(output(t, "go", "run", "./examples/definitions")), &definitions))
	assert.Contains(t, definitions.Queues, struct{ Name string }{"orders.dead"})
}

func TestStatsD(t *testing.T) {
	t.Parallel()
	listener, err := net.ListenPacket("udp", "127.0.0.1:0")
	require.NoError(t, err)
	defer listener.Close()
	output(t, "go", "run", "./examples/statsd", "-statsd", listener.LocalAddr().String())
	require.NoError(t, listener.SetDeadline(time.Now().Add(time.Minute)))
	for packet := make([]byte, 512); !strings.HasPrefix(string(packet), "dedup.report.duplicate:1|c\ndedup.report.duplicate.time:"); {
		_, _, err := listener.ReadFrom(packet)
		require.NoError(t, err)
	}
}
