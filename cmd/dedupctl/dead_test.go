package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/consumer"
	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/memstore"
	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

var night = time.Date(2027, 1, 2, 3, 0, 0, 0, time.UTC)

// deadRig is a queue and its dead queue.
type deadRig struct {
	ctl
	queue, dead string
}

func newDeadRig(t *testing.T) deadRig {
	t.Parallel()
	queue := testenv.Name(t)
	broker().DeleteAtEnd(t, queue)
	return deadRig{withBroker(t), queue, queue + ".dead"}
}

// declare makes a dead queue that drops any message that is handed back, unless more says otherwise.
func (r deadRig) declare(more amqp.Table) deadRig {
	args := amqp.Table{"x-queue-type": "quorum", "x-delivery-limit": 0}
	for name, value := range more {
		args[name] = value
	}
	broker().Declare(r.t, r.queue, nil)
	broker().Declare(r.t, r.dead, args)
	return r
}

func parkedCopy(d amqp.Delivery, reason string, at time.Time) amqp.Publishing {
	return rabbit.Copy(&d, rabbit.History{Attempts: 1, Reason: reason, ParkedAt: at}, "").Publishing
}

// park parks n messages in one second, with the IDs from first up, and "odd" or "even" as their reasons.
func (r deadRig) park(first, n int) (ids []string) {
	var messages []amqp.Publishing
	for i := first; i < first+n; i++ {
		ids = append(ids, fmt.Sprint(i))
		messages = append(messages, parkedCopy(amqp.Delivery{MessageId: fmt.Sprint(i), Body: []byte("order")}, []string{"even", "odd"}[i%2], night))
	}
	broker().Publish(r.t, r.dead, messages...)
	return ids
}

// do runs a dead command on the rig's queue.
func (r deadRig) do(code int, command string, args ...string) string {
	r.t.Helper()
	return r.run(code, append([]string{"dead", command, r.queue}, args...)...)
}

func (r deadRig) command(command string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(r.t.Context(), binary(), append([]string{"dead", command, r.queue}, args...)...)
	cmd.Env = append(os.Environ(), r.env...)
	return cmd
}

func (r deadRig) listed(args ...string) (ids []string) {
	r.t.Helper()
	var letters []letter
	out, err := r.command("list", append(args, "--json")...).Output()
	require.NoError(r.t, err)
	require.NoError(r.t, json.Unmarshal(out, &letters))
	for _, l := range letters {
		ids = append(ids, l.ID)
	}
	return ids
}

// drain empties a queue, and returns its messages' IDs.
func (r deadRig) drain(queue string) (ids []string) {
	for _, d := range broker().Take(r.t, queue, broker().Depth(r.t, queue)) {
		ids = append(ids, d.MessageId)
	}
	return ids
}

func (r deadRig) awaitDepth(queue string, n int) {
	r.t.Helper()
	testenv.AwaitCount(r.t, "messages in "+queue, n, func() int { return broker().Depth(r.t, queue) })
}

// consume runs a consumer that parks a message at its first failure.
func (r deadRig) consume(q consumer.Queue, handler func(*message.Message) error) (stop func() error) {
	guard := testenv.NewGuard(r.t, memstore.New(memstore.Config{}), dedup.Config{Namespace: "n"})
	c, err := consumer.New(consumer.Config{URL: broker().URL(), Guard: guard.Guard, RetryDelays: []time.Duration{}, Logger: guard.Log.Logger()})
	require.NoError(r.t, err)
	q.Name = r.queue
	c.HandleQueue(q, handler)
	return testenv.Start(r.t, c)
}

func writeFile(t *testing.T, content string) string {
	path := filepath.Join(t.TempDir(), "parked.jsonl")
	require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

func TestCausesFoldIDsAndNumbers(t *testing.T) {
	for _, test := range []struct{ reason, id, want string }{
		{"order 17 has a total of -3.50", "", "order # has a total of #"},
		{"order 123456 has a total of 1,000", "", "order # has a total of #"},
		{"no account abcdefab-abcd-4bcd-abcd-abcdefabcdef", "", "no account #"},
		{"charge ch_3Nx9Yz failed after 1.5s", "", "charge ch_# failed after #"},
		{"dial tcp 10.0.0.7:5432: refused at 2027-01-02T03:04:05Z", "", "dial tcp #: refused at #"},
		{"no user ann.lee@example.com", "", "no user #"},
		{"cannot book wXyZabcdEFgh:\n  full", "wXyZabcdEFgh", "cannot book #: full"},
		{"cannot book order-7 after order-71", "order-7", "cannot book # after order-#"},
		{"the card is stuck", "stuck", "the card is stuck"},
	} {
		assert.Equal(t, test.want, causeOf(test.reason, test.id))
	}
}

func TestSummaryAndFilters(t *testing.T) {
	r := newDeadRig(t).declare(nil)
	at := func(minutes time.Duration) time.Time { return night.Add(minutes * time.Minute) }
	broker().Publish(t, r.dead,
		parkedCopy(amqp.Delivery{MessageId: "c", Type: "paid", RoutingKey: "eu"}, "Timeout after 31s, giving up", at(2)),
		parkedCopy(amqp.Delivery{MessageId: "a", Type: "paid", RoutingKey: "us"}, "Timeout after 2s, giving up", at(0)),
		parkedCopy(amqp.Delivery{MessageId: "b", Type: "voided", RoutingKey: "eu"}, "no account 7", at(1)),
		amqp.Publishing{MessageId: "stray"})

	var groups []group
	r.json(&groups, "dead", "summary", r.queue)
	assert.Equal(t, []group{
		{"Timeout after #, giving up", 2, at(0), at(2), "c", "Timeout after 31s, giving up"},
		{"", 1, time.Time{}, time.Time{}, "stray", ""},
		{"no account #", 1, at(1), at(1), "b", "no account 7"},
	}, groups)
	assert.Regexp(t, `\n2 .*giving up\n2 .*\(other reasons\)\n$`, r.do(0, "summary", "--groups", "1"))

	for _, test := range []struct{ flags, want []string }{
		{[]string{"--reason", "TIMEOUT"}, []string{"a", "c"}},
		{[]string{"--reason", "after #, giving"}, []string{"a", "c"}},
		{[]string{"--reason", "31s", "--reason", "account"}, []string{"b", "c"}},
		{[]string{"--since", "2027-01-02T03:01:00Z"}, []string{"b", "c"}},
		{[]string{"--until", "2027-01-02 04:01:00+01:00"}, []string{"a", "b"}},
		{[]string{"--type", "paid", "--routing-key", "eu"}, []string{"c"}},
		{[]string{"--type", "paid", "--limit", "1"}, []string{"a"}},
		{[]string{"b", "c", "--type", "voided", "--type", "paid"}, []string{"b", "c"}},
	} {
		assert.Equal(t, test.want, r.listed(test.flags...), test.flags)
		var exported []string
		for line := range strings.Lines(r.do(0, "export", test.flags...)) {
			p, err := decodeLine([]byte(line))
			require.NoError(t, err)
			exported = append(exported, p.Message.MessageId)
		}
		assert.ElementsMatch(t, test.want, exported, test.flags)
		for _, command := range []string{"replay", "delete"} {
			assert.Equal(t, fmt.Sprintf("would %s  %d\n", command, len(test.want)), r.do(0, command, append(test.flags, "--dry-run")...))
		}
	}

	assert.Empty(t, r.listed("--type", "pai"))
	for _, args := range [][]string{{"replay"}, {"export"}, {"delete", "--yes"}} {
		assert.Contains(t, r.do(exitNo, args[0], append(args[1:], "--type", "pai")...), "no parked message matches")
	}

	assert.Equal(t, "deleted  1\n", r.do(0, "delete", "--reason", "timeout", "--limit", "1", "--yes"))
	assert.Equal(t, "replayed  2\n", r.do(0, "replay", "--routing-key", "eu"))
	assert.Equal(t, []string{"b", "c"}, r.drain(r.queue))
	assert.Equal(t, []string{"stray"}, r.drain(r.dead))
}

func TestBadFlagsChangeNothing(t *testing.T) {
	r := newDeadRig(t).declare(nil)
	ids := r.park(0, 2)
	for want, args := range map[string][]string{
		"--yes":             {"delete", "--all"},
		"IDs or --all":      {"delete", "--yes"},
		"--reason is empty": {"delete", "--yes", "--reason", ""},
		"--type is empty":   {"delete", "--yes", "--type", ""},
		"key is empty":      {"delete", "--yes", "--routing-key", ""},
		"--limit":           {"delete", "--yes", "--limit=-1"},
		"with its zone":     {"delete", "--yes", "--until", "2027-01-02T03:00:00"},
		"--since:":          {"replay", "--since", "01/02/2027"},
		"later than":        {"replay", "--since", "1h", "--until", "2h"},
		"--rate must":       {"replay", "--all", "--rate", "0"},
		"messages a second": {"replay", "--all", "--rate", "NaN"},
		"no such file":      {"import", t.TempDir() + "/typo"},
	} {
		assert.Contains(t, r.do(exitUsage, args[0], args[1:]...), want)
	}
	assert.Equal(t, "deleted  0\n", r.do(0, "delete", "--yes", "--limit", "0"))
	assert.Equal(t, ids, r.drain(r.dead))
}

// seen is what a handler can tell of a message.
type seen struct {
	consumer.Delivery
	metadata message.Metadata
	body     string
}

func TestReplayShowsTheHandlerWhatWasParked(t *testing.T) {
	r := newDeadRig(t)
	sightings := make(chan seen, 10)
	r.consume(consumer.Queue{Bindings: []consumer.Binding{{Exchange: "amq.direct", Key: r.queue + ".paid"}}}, func(msg *message.Message) error {
		delete(msg.Metadata, rabbit.DeliveryCount)
		sightings <- seen{consumer.DeliveryOf(msg), msg.Metadata, string(msg.Payload)}
		return dedup.Permanent(assert.AnError)
	})
	other, ch := r.queue+"_other", broker().Channel(t)
	broker().Declare(t, other, nil)
	broker().DeleteAtEnd(t, other)
	// It is reached by the routing key, by CC and by BCC, and by the last two on the default exchange too.
	for _, key := range []string{r.queue + ".paid", other} {
		require.NoError(t, ch.QueueBind(other, key, "amq.direct", false, nil))
	}
	sent := everything().Message
	sent.Headers["CC"], sent.Headers["BCC"] = []any{other}, []any{other}
	require.NoError(t, ch.Publish("amq.direct", r.queue+".paid", false, false, amqp.Publishing{
		Headers: sent.Headers, ContentType: sent.ContentType, ContentEncoding: sent.ContentEncoding, Priority: 9, CorrelationId: sent.CorrelationId,
		ReplyTo: sent.ReplyTo, Expiration: "600000", MessageId: "a", Timestamp: sent.Timestamp, Type: sent.Type, UserId: "guest", AppId: sent.AppId, Body: sent.Body,
	}))
	first := <-sightings
	require.Equal(t, []any{"amq.direct", "guest", uint8(9)}, []any{first.Exchange, first.UserID, first.Priority})

	broker().Ctl("add_user", r.queue, "secret")
	broker().Ctl("set_permissions", r.queue, "^$", `^amq\.default$`, "^"+r.queue)
	r.env = []string{"DEDUP_AMQP=amqp://" + r.queue + ":secret@" + broker().Addr + "/"}
	for _, throughAFile := range []bool{false, true} {
		r.awaitDepth(r.dead, 1)
		if throughAFile {
			assert.Equal(t, "imported  1\nreplaced  1\n", r.do(0, "import", "--replace", writeFile(t, r.do(0, "export"))))
		}
		assert.Equal(t, "replayed  1\n", r.do(0, "replay", "a"))
		assert.Equal(t, first, <-sightings)
	}
	assert.Equal(t, 1, broker().Depth(t, other))
}

func TestMessagesThatTheBrokerParked(t *testing.T) {
	r := newDeadRig(t)
	broker().Declare(t, r.dead, testenv.Quorum())
	broker().Declare(t, r.queue, amqp.Table{"x-dead-letter-exchange": "", "x-dead-letter-routing-key": r.dead})
	ch := broker().Channel(t)
	require.NoError(t, ch.QueueBind(r.queue, r.queue+".paid", "amq.direct", false, nil))
	for _, id := range []string{"direct", "through a file"} {
		require.NoError(t, ch.Publish("amq.direct", r.queue+".paid", false, false, amqp.Publishing{MessageId: id, Expiration: "1", UserId: "guest", Priority: 7}))
	}
	r.awaitDepth(r.dead, 2)
	assert.Regexp(t, `\n2 +20\S+ +20\S+ +direct +dead-lettered by the broker: expired\n`, r.do(0, "summary"))
	r.do(0, "import", "--replace", writeFile(t, r.do(0, "export", "through a file")))
	assert.Equal(t, "replayed  2\n", r.do(0, "replay", "--reason", "expired", "--since", "1h", "--routing-key", r.queue+".paid"))

	sightings := make(chan consumer.Delivery, 2)
	r.consume(consumer.Queue{}, func(msg *message.Message) error {
		sightings <- consumer.DeliveryOf(msg)
		return nil
	})
	for range 2 {
		d := <-sightings
		assert.Equal(t, []any{"amq.direct", r.queue + ".paid", "1", "guest", uint8(7)}, []any{d.Exchange, d.RoutingKey, d.Expiration, d.UserID, d.Priority})
	}
}

func TestReplayByIDMissesNothing(t *testing.T) {
	r := newDeadRig(t).declare(nil)
	var messages []amqp.Publishing
	for i := range 40 {
		messages = append(messages, parkedCopy(amqp.Delivery{MessageId: fmt.Sprint(i%20, ",x"), Priority: uint8(i % 2 * 9)}, "boom", night))
	}
	broker().Publish(t, r.dead, messages...)
	assert.Equal(t, "replayed   4\nnot found  typo\n", r.do(exitNo, "replay", "18,x", "19,x", "typo"))
	assert.ElementsMatch(t, []string{"18,x", "18,x", "19,x", "19,x"}, r.drain(r.queue))
	assert.Equal(t, 36, broker().Depth(t, r.dead))
}

// moveHead does what a consumer's upkeep does.
func (r deadRig) moveHead(ch *amqp.Channel) {
	d, found, err := ch.Get(r.dead, true)
	require.NoError(r.t, err)
	require.True(r.t, found)
	out, _ := rabbit.Queues(r.queue).PutBack(&d, "", 128<<10)
	confirm, err := ch.PublishWithDeferredConfirm("", r.dead, false, false, out.Publishing)
	require.NoError(r.t, err)
	require.True(r.t, confirm.Wait())
}

func TestReplayKeepsTheOrderOfParking(t *testing.T) {
	r := newDeadRig(t).declare(nil)
	ch, random := broker().Channel(t), rand.New(rand.NewPCG(1, 2))
	require.NoError(t, ch.Confirm(false))
	var ids []string
	for range 8 {
		ids = append(ids, r.park(len(ids), 1+len(ids))...)
		for range 1 + random.IntN(20) {
			r.moveHead(ch)
		}
	}
	assert.Equal(t, ids, r.listed())
	r.do(0, "import", "--replace", writeFile(t, r.do(0, "export", "--reason", "odd")))
	r.do(0, "replay", "--limit", "100")
	r.do(0, "replay", "--all")
	assert.Equal(t, ids, r.drain(r.queue))
}

func TestUpkeepDoesNotReorderAReplay(t *testing.T) {
	r := newDeadRig(t).declare(nil)
	ids := r.park(0, 5)
	stop := r.consume(consumer.Queue{}, func(*message.Message) error { return nil })
	time.Sleep(time.Second) // Its upkeep moves a message at the start.
	require.NoError(t, stop())
	r.awaitDepth(r.dead, 5)
	r.do(0, "replay", "--all")
	assert.Equal(t, ids, slices.Compact(r.drain(r.queue)), "a stop between its copy and its ack doubles a message")
}

// inProcess returns a reader, for tests that act between its steps.
func (r deadRig) inProcess() *reader {
	reader, err := (&app{cli: &cli{AMQP: broker().URL()}, ctx: context.Background(), log: os.Stderr}).openDead(rabbit.Queues(r.queue))
	require.NoError(r.t, err)
	r.t.Cleanup(reader.close)
	return reader
}

func TestLookSeesEachOnceWhileMessagesMoveAndCome(t *testing.T) {
	r := newDeadRig(t).declare(nil)
	ch := broker().Channel(t)
	require.NoError(t, ch.Confirm(false))
	ids := r.park(0, 20)
	var visits testenv.Ledger
	require.NoError(t, r.inProcess().visitEach(func(m *parked) error {
		visits.Add(m.id())
		r.park(100+visits.Keys(), 1)
		if m.id() == "2" {
			r.moveHead(ch)
		}
		return nil
	}))
	for _, id := range ids {
		assert.Equal(t, 1, visits.Count(id), id)
	}
	assert.Empty(t, visits.Doubled())
}

func TestPlanEndsWhenItsMessagesHaveGone(t *testing.T) {
	r := newDeadRig(t).declare(nil)
	ids, reader, all := r.park(0, 10), r.inProcess(), &selection{}
	places, err := all.survey(reader, func(*parked) {})
	require.NoError(t, err)
	broker().Take(t, r.dead, 2)
	require.NoError(t, newPlan(places, true).carryOut(reader, all.matches, stepMessages, func(messages []*parked) error { return replay(reader, messages) }))
	assert.Equal(t, ids[2:], r.drain(r.queue))
}

func TestReplayEndsThoughMessagesAreParkedAgain(t *testing.T) {
	r := newDeadRig(t)
	var runs testenv.Ledger
	r.consume(consumer.Queue{}, func(msg *message.Message) error {
		runs.Add(msg.UUID)
		return dedup.Permanent(assert.AnError)
	})
	broker().Publish(t, r.queue, testenv.Orders(100, 1)...)
	r.awaitDepth(r.dead, 100)
	assert.Equal(t, "replayed  100\n", r.do(0, "replay", "--all", "--rate", "200"))
	r.awaitDepth(r.dead, 100)
	for id, n := range runs.Counts() {
		assert.Equal(t, 2, n, id)
	}
}

func TestOperatorsTakeTurns(t *testing.T) {
	r := newDeadRig(t).declare(nil)
	r.park(0, 600)
	var operators sync.WaitGroup
	for want, args := range map[string][]string{
		"replayed  300\n":   {"replay", "--reason", "odd"},
		"deleted  100\n":    {"delete", "--reason", "even", "--limit", "100", "--yes"},
		"would replay  1\n": {"replay", "598", "--dry-run"},
	} {
		operators.Go(func() {
			out, err := r.command(args[0], args[1:]...).Output()
			assert.NoError(t, err)
			assert.Equal(t, want, string(out))
		})
	}
	operators.Wait()
	assert.Equal(t, []int{300, 200}, []int{broker().Depth(t, r.queue), broker().Depth(t, r.dead)})
}

func TestInterruptedPacedReplayGoesOnInOrder(t *testing.T) {
	r := newDeadRig(t).declare(nil)
	ids := r.park(0, 200)
	var out bytes.Buffer
	slow, started := r.command("replay", "--all", "--rate", "5"), time.Now()
	slow.Stderr = &out
	require.NoError(t, slow.Start())
	r.awaitDepth(r.queue, 4)
	require.NoError(t, slow.Process.Signal(syscall.SIGINT))
	require.Error(t, slow.Wait())
	sent := broker().Depth(t, r.queue)
	assert.LessOrEqual(t, float64(sent), 1+5*time.Since(started).Seconds())
	assert.Contains(t, out.String(), fmt.Sprintf("replayed %d, then stopped, with no message lost: interrupted", sent))

	r.do(0, "replay", "--all")
	assert.Equal(t, ids, r.drain(r.queue))
}

func TestHangUpAndRepeatedSignalDoubleNothing(t *testing.T) {
	// Under nohup a child would ignore SIGHUP as we do, unless we catch it.
	_, stop := signal.NotifyContext(t.Context(), syscall.SIGHUP)
	defer stop()
	r := newDeadRig(t).declare(nil)
	ids := r.park(0, 100)
	for _, signal := range []syscall.Signal{syscall.SIGHUP, syscall.SIGTERM} {
		before := broker().Depth(t, r.queue)
		slow := r.command("replay", "--all", "--rate", "2")
		require.NoError(t, slow.Start())
		testenv.AwaitCount(t, "a replay", 1, func() int { return min(broker().Depth(t, r.queue)-before, 1) })
		// timeout signals its command, and then its whole process group.
		require.NoError(t, slow.Process.Signal(signal))
		time.Sleep(time.Millisecond)
		_ = slow.Process.Signal(signal)
		require.Error(t, slow.Wait())
		require.Equal(t, exitFailed, slow.ProcessState.ExitCode(), signal)
	}
	r.do(0, "replay", "--all")
	assert.Equal(t, ids, r.drain(r.queue))
}

func TestDeadQueuesOwnNameIsRefused(t *testing.T) {
	r := newDeadRig(t).declare(nil)
	for _, command := range []string{"queues", "doctor"} {
		out := r.run(exitNo, command, r.dead)
		assert.Contains(t, out, "give the name "+r.queue)
		assert.NotContains(t, out, "Start a consumer")
	}
}

func TestKilledReplayLosesNothingAndFreesItsTurn(t *testing.T) {
	r := newDeadRig(t).declare(amqp.Table{"x-delivery-limit": 20})
	ids := r.park(0, 600)
	killed := r.command("replay", "--reason", "odd", "--rate", "20")
	require.NoError(t, killed.Start())
	r.awaitDepth(r.queue, 20)
	require.NoError(t, killed.Process.Kill())
	require.Error(t, killed.Wait())

	r.do(0, "replay", "--all")
	replayed := r.drain(r.queue)
	assert.Subset(t, replayed, ids)
	assert.LessOrEqual(t, len(replayed), len(ids)+stepMessages)
	assert.Zero(t, broker().Depth(t, r.dead))
}

func TestFailedOutputLosesNothing(t *testing.T) {
	r := newDeadRig(t).declare(nil)
	ids := r.park(0, 300)
	fullDisk, err := os.OpenFile("/dev/full", os.O_WRONLY, 0)
	require.NoError(t, err)
	defer fullDisk.Close()
	unread, closedPipe, err := os.Pipe()
	require.NoError(t, err)
	defer closedPipe.Close()
	require.NoError(t, unread.Close())

	for want, file := range map[string]*os.File{"no space left": fullDisk, "broken pipe": closedPipe} {
		for _, command := range []string{"export", "list"} {
			var log bytes.Buffer
			cmd := r.command(command)
			cmd.Stdout, cmd.Stderr = file, &log
			require.Error(t, cmd.Run())
			assert.Equal(t, exitFailed, cmd.ProcessState.ExitCode())
			assert.Contains(t, log.String(), want)
		}
	}
	assert.Equal(t, ids, r.listed())
}

func TestFullDeadQueueCanBeEmptied(t *testing.T) {
	r := newDeadRig(t).declare(amqp.Table{"x-delivery-limit": 20, "x-max-length": 50, "x-overflow": "reject-publish"})
	ch := broker().Channel(t)
	require.NoError(t, ch.Confirm(false))
	var ids []string
	for {
		confirm, err := ch.PublishWithDeferredConfirm("", r.dead, false, false, amqp.Publishing{MessageId: fmt.Sprint(len(ids))})
		require.NoError(t, err)
		if !confirm.Wait() {
			break
		}
		ids = append(ids, fmt.Sprint(len(ids)))
	}
	assert.Contains(t, r.do(exitFailed, "delete", "--limit", "1", "--yes"), "raise its length limit", "the oldest cannot be known")
	r.do(0, "replay", "--all")
	assert.Subset(t, r.drain(r.queue), ids)
	assert.Zero(t, broker().Depth(t, r.dead))
}

func TestRefusedCopyLosesNothing(t *testing.T) {
	r := newDeadRig(t)
	broker().Declare(t, r.queue, amqp.Table{"x-max-length": 5, "x-overflow": "reject-publish"})
	broker().Declare(t, r.dead, amqp.Table{"x-queue-type": "quorum", "x-delivery-limit": 0})
	ids := r.park(0, 20)
	assert.Contains(t, r.do(exitFailed, "replay", "--all"), "replayed 5, then stopped")
	assert.Equal(t, ids, append(r.drain(r.queue), r.listed()...))
}

func TestHeadersThatFillTheFrameStopNothing(t *testing.T) {
	r := newDeadRig(t).declare(amqp.Table{"x-delivery-limit": 20})
	frame := r.inProcess().conn.FrameSize()
	r.park(0, 4)
	// The first has no room for a stamp. The second has none even for its user ID as a header.
	broker().Publish(t, r.dead,
		amqp.Publishing{MessageId: "tight", Headers: amqp.Table{"h": strings.Repeat("x", frame-90)}},
		amqp.Publishing{MessageId: "stuck", UserId: "guest", Headers: amqp.Table{"h": strings.Repeat("x", frame-50)}})
	r.park(4, 20)
	assert.Len(t, r.listed(), 26)
	assert.Equal(t, "replayed  1\n", r.do(0, "replay", "23"))
	assert.Equal(t, "deleted  2\n", r.do(0, "delete", "tight", "stuck", "--yes"))
	assert.Len(t, r.drain(r.dead), 23)
}

func TestQueuesCountsEveryHelper(t *testing.T) {
	r := newDeadRig(t)
	q, ch := rabbit.Queues(r.queue), broker().Channel(t)
	for name, n := range map[string]int{
		r.queue: 1, q.Partition(0): 2, q.Partition(1): 4, q.Partition(2): 0, q.Due(): 3, q.Suspect(): 5, q.Dead(): 6,
		q.Delay(time.Second): 8, q.Delay(5 * time.Minute): 16, q.Delay(7 * time.Second): 32,
	} {
		broker().Declare(t, name, nil)
		broker().Publish(t, name, testenv.Orders(n, 1)...)
		t.Cleanup(func() { _, _ = ch.QueueDelete(name, false, false, false) })
	}
	_, err := ch.Consume(q.Partition(2), "", false, false, false, false, nil)
	require.NoError(t, err)
	var states []queueState
	r.json(&states, "queues", r.queue, "--delay", "7s")
	assert.Equal(t, []queueState{{
		Queue: r.queue, Exists: true, Ready: 7, Waiting: 56, Due: 3, Suspect: 5, Parked: 6, Partitions: 3, Unserved: 2, Delays: []string{"1s", "7s", "5m0s"},
	}}, states)
	assert.Regexp(t, `(?s) +7 +24 +3 +5 +6 +0 +3 \(2 with no consumer\).*there is no queue typo`, r.run(exitNo, "queues", r.queue, "typo"))
}

func TestReplayNeedsFewLapsThoughClocksDiffer(t *testing.T) {
	r := newDeadRig(t).declare(nil)
	const total, maxStep = 1500, 50
	// Two replicas park two messages a second each, and the clock of one is ten seconds ahead.
	var messages []amqp.Publishing
	for i := range total {
		messages = append(messages, parkedCopy(amqp.Delivery{MessageId: fmt.Sprint(i)}, "boom", night.Add(time.Duration(i/4+i%2*10)*time.Second)))
	}
	broker().Publish(t, r.dead, messages...)
	reader, all := r.inProcess(), &selection{}
	places, err := all.survey(reader, func(*parked) {})
	require.NoError(t, err)

	var removed []place
	steps := 0
	require.NoError(t, newPlan(places, true).carryOut(reader, all.matches, maxStep, func(messages []*parked) error {
		steps++
		for _, m := range messages {
			removed = append(removed, m.place())
		}
		return discard(reader, messages)
	}))
	assert.Equal(t, places, removed)
	assert.Less(t, steps, 10*total/maxStep, "that is ten laps")
}

// It changes frame_max, so it uses the broker on which no test depends on that.
func TestMessageGrownPastTheFrameCanBeFreed(t *testing.T) {
	t.Parallel()
	server, queue := managed(), testenv.Name(t)
	r := deadRig{ctl{t, []string{"DEDUP_AMQP=" + server.URL()}}, queue, queue + ".dead"}
	server.DeleteAtEnd(t, r.queue)
	server.Declare(t, r.dead, testenv.Quorum())
	server.Declare(t, r.queue, amqp.Table{"x-dead-letter-exchange": "", "x-dead-letter-routing-key": r.dead})
	server.Publish(t, r.queue, amqp.Publishing{MessageId: "grown", Expiration: "1", Headers: amqp.Table{"h": strings.Repeat("x", 128<<10-100)}})
	testenv.AwaitCount(t, "parked messages", 1, func() int { return server.Depth(t, r.dead) })
	assert.Contains(t, r.do(exitFailed, "summary"), "raise frame_max")

	server.Ctl("eval", "application:set_env(rabbit, frame_max, 1048576).")
	assert.Equal(t, "deleted  1\n", r.do(0, "delete", "grown", "--yes"))
}

func TestSlowLeaderDoesNotMakeTheQueueLookEmpty(t *testing.T) {
	r := newDeadRig(t).declare(nil)
	ids, reader, leader := r.park(0, 3), r.inProcess(), "('%2F_"+r.dead+"')."
	require.NoError(t, reader.lock())
	broker().Ctl("eval", "sys:suspend"+leader)
	var visits testenv.Ledger
	ended := make(chan error, 1)
	go func() {
		ended <- reader.visitEach(func(m *parked) error {
			visits.Add(m.id())
			return nil
		})
	}()
	time.Sleep(time.Second) // The broker waits a quarter of that for each count.
	broker().Ctl("eval", "sys:resume"+leader)
	require.NoError(t, <-ended)
	assert.Equal(t, len(ids), visits.Keys())
	reader.unlock()
	assert.Equal(t, ids, r.listed())
}
