package faults

import (
	"bufio"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

var (
	broker      = testenv.Shared(testenv.StartRabbitMQ)
	redisServer = testenv.Shared(testenv.StartRedis)
)

// entry is a line of a journal.
type entry struct {
	id  string
	pid int
	at  time.Time
}

func (e entry) String() string {
	return fmt.Sprint(e.at.Format("15:04:05.000 "), e.id, " in ", e.pid, ";")
}

// journal is the ledger of a test's children: a file, which kill -9 cannot touch.
type journal struct {
	t       *testing.T
	path    string
	reader  *bufio.Reader
	partial string
	entries map[string][]entry // by kind
	effects map[string]int
}

// newChild returns settings for a child on the shared servers, and its journal.
func newChild(t *testing.T) (child, *journal) {
	j := newJournal(t)
	c := child{AMQP: broker().URL(), Redis: redisServer().Addr, Queue: testenv.Name(t), Journal: j.path, Lease: 2 * time.Second}
	broker().DeleteAtEnd(t, c.Queue)
	return c, j
}

func newJournal(t *testing.T) *journal {
	path := filepath.Join(t.TempDir(), "journal")
	file, err := os.Create(path)
	require.NoError(t, err)
	t.Cleanup(func() { _ = file.Close() })
	return &journal{t: t, path: path, reader: bufio.NewReader(file), entries: map[string][]entry{}, effects: map[string]int{}}
}

// of returns every entry of a kind so far.
func (j *journal) of(kind string) []entry {
	for {
		text, err := j.reader.ReadString('\n')
		j.partial += text
		if err != nil {
			return j.entries[kind]
		}
		fields := strings.Fields(j.partial)
		pid, _ := strconv.Atoi(fields[2])
		at, _ := strconv.ParseInt(fields[3], 10, 64)
		j.partial, j.entries[fields[0]] = "", append(j.entries[fields[0]], entry{fields[1], pid, time.UnixMilli(at)})
		if fields[0] == "effect" {
			j.effects[fields[1]]++
		}
	}
}

// ledger returns how many effects each ID has had.
func (j *journal) ledger() map[string]int {
	j.of("effect")
	return j.effects
}

func (j *journal) await(n int, kind string) {
	j.t.Helper()
	testenv.AwaitCount(j.t, kind+" entries", n, func() int { return len(j.of(kind)) })
}

// spawn starts a child, without waiting for it.
func (j *journal) spawn(c child) *testenv.Process {
	settings, err := json.Marshal(c)
	require.NoError(j.t, err)
	program, err := os.Executable()
	require.NoError(j.t, err)
	p := testenv.Run(j.t, &testenv.Process{Path: program, Env: []string{childVariable + "=" + string(settings), "GORACE=halt_on_error=1 atexit_sleep_ms=0"}})
	j.t.Cleanup(func() {
		if out := p.Output(); j.t.Failed() || strings.Contains(out, "DATA RACE") {
			j.t.Errorf("a child's output ends:\n%s", out[max(0, len(out)-4000):])
		}
	})
	return p
}

// start starts a child and waits until it consumes.
func (j *journal) start(c child) *testenv.Process {
	ready := len(j.of("ready"))
	p := j.spawn(c)
	j.await(ready+1, "ready")
	return p
}
