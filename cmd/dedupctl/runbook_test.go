package main

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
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

type order struct {
	Number   int    `json:"number"`
	Currency string `json:"currency"`
	Test     bool   `json:"test"`
}

// nightOrders returns n orders. Of each 20, three are tests and one has a bad currency.
func nightOrders(n int) (messages []amqp.Publishing) {
	for i := range n {
		o := order{Number: i, Currency: "EUR", Test: i%20 >= 1 && i%20 <= 3}
		if i%20 == 4 {
			o.Currency = "EURO"
		}
		body, _ := json.Marshal(o)
		messages = append(messages, amqp.Publishing{MessageId: fmt.Sprint("order-", i), Body: body})
	}
	return messages
}

// runbookCommands returns the lines of the page's shell blocks.
func runbookCommands(t *testing.T) (commands []string) {
	page, err := os.ReadFile(filepath.Join(testenv.Root(), "docs", "dead-letters.md"))
	require.NoError(t, err)
	for _, block := range regexp.MustCompile("(?s)```sh\n(.*?)\n```").FindAllStringSubmatch(string(page), -1) {
		commands = append(commands, strings.Split(block[1], "\n")...)
	}
	return commands
}

func TestRunbook(t *testing.T) {
	r, total := newDeadRig(t), 1000
	if testenv.Soak {
		total = 50_000
	}
	timedOut, tests, broken := total*16/20, total*3/20, total/20
	var charged testenv.Ledger
	var cardServiceUp atomic.Bool
	r.consume(consumer.Queue{}, func(msg *message.Message) error {
		var o order
		assert.NoError(t, json.Unmarshal(msg.Payload, &o))
		switch {
		case o.Test:
			return dedup.Permanent(fmt.Errorf("test order %d has no account", o.Number))
		case o.Currency != "EUR":
			return dedup.Permanent(fmt.Errorf("order %d has the unknown currency %q", o.Number, o.Currency))
		case !cardServiceUp.Load():
			return dedup.Permanent(fmt.Errorf("the card service timed out after %v", time.Duration(o.Number+1000)*time.Millisecond))
		}
		charged.Add(msg.UUID)
		return nil
	})
	orders := nightOrders(total)
	broker().Publish(t, r.queue, orders...)
	r.awaitDepth(r.dead, total)
	cardServiceUp.Store(true)

	dir, transcript := t.TempDir(), ""
	for _, command := range runbookCommands(t) {
		cmd := exec.Command("sh", "-c", strings.ReplaceAll(command, " orders", " "+r.queue))
		cmd.Dir, cmd.Env = dir, append(append(os.Environ(), r.env...), "PATH="+filepath.Dir(binary())+":"+os.Getenv("PATH"))
		started := time.Now()
		out, err := cmd.CombinedOutput()
		require.NoError(t, err, "%s:\n%s", command, out)
		if strings.Contains(command, "--rate 500") {
			assert.Greater(t, time.Since(started).Seconds(), float64(timedOut-25)/500)
		}
		t.Logf("%v: %s", time.Since(started).Round(time.Millisecond), command)
		transcript += string(out)
	}
	assert.Regexp(t, fmt.Sprintf(`(?s)\n%d [^\n]*the card service timed out after #\n%d [^\n]*test order # has no account\n%d [^\n]*order # has the unknown currency "EURO"\n`+
		`.*would replay +%[1]d\nreplayed +%[1]d\nwould delete +%[2]d\ndeleted +%[2]d\nimported +%[3]d\nreplaced +%[3]d\nreplayed +%[3]d\n.*REASON\n$`,
		timedOut, tests, broken), transcript)

	charged.AwaitKeys(t, total-tests)
	for _, sent := range orders {
		want := 1
		if strings.Contains(string(sent.Body), `"test":true`) {
			want = 0
		}
		require.Equal(t, want, charged.Count(sent.MessageId), sent.MessageId)
	}
	var states []queueState
	r.json(&states, "queues", r.queue)
	assert.Zero(t, states[0].Ready+states[0].Waiting+states[0].Due+states[0].Suspect+states[0].Parked)
	assert.Positive(t, states[0].Consumers)
}
