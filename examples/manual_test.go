package examples

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

// These tests run the programs that open the manual's pages.

func TestInbox(t *testing.T) {
	t.Parallel()
	assert.Equal(t, "orders: 1\n", output(t, "go", "run", "./examples/inbox"))
}

func TestOutbox(t *testing.T) {
	t.Parallel()
	assert.Equal(t, "a receipt for a book\n", output(t, "go", "run", "./examples/outbox"))
}

func TestSQLStoreRemembersAcrossRuns(t *testing.T) {
	t.Parallel()
	program, file := testenv.Build(t, "./examples/sqlstore"), filepath.Join(t.TempDir(), "keys.db")
	assert.Equal(t, "sending invoices\nreplayed: false\n", output(t, program, "-db", file))
	assert.Equal(t, "replayed: true\n", output(t, program, "-db", file))
}

// serveExample starts an example that listens, and returns its URL.
func serveExample(t *testing.T, pkg string) string {
	program, addr := testenv.Build(t, pkg), testenv.Addr(t)
	testenv.Run(t, &testenv.Process{Path: program, Args: []string{"-addr", addr}, Ready: testenv.Listening(addr)})
	return "http://" + addr
}

func TestIdempotencyKey(t *testing.T) {
	t.Parallel()
	url := serveExample(t, "./examples/http") + "/orders"
	post := func(key string) string {
		return output(t, testenv.Tool(t, "curl"), "-i", "-X", "POST", "-H", "Idempotency-Key: "+key, url)
	}
	assert.Contains(t, post("a1"), "order 1\n")
	retry := post("a1")
	assert.Contains(t, retry, "order 1\n")
	assert.Contains(t, retry, "Idempotent-Replayed: true")
	assert.Contains(t, post("a2"), "order 2\n")
}

func TestMetrics(t *testing.T) {
	t.Parallel()
	metrics := output(t, testenv.Tool(t, "curl"), "-s", serveExample(t, "./examples/metrics")+"/metrics")
	for _, outcome := range []string{"started", "handled", "duplicate"} {
		assert.Contains(t, metrics, `dedup_outcomes_total{dedup_namespace="billing",outcome="`+outcome+`",scope="report"} 1`)
	}
}
