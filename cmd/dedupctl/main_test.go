package main

import (
	"bytes"
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/prometheus/client_golang/prometheus"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/consumer"
	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/deduphttp"
	"github.com/watermilldedup/watermill-dedup/dedup/dedupprom"
	"github.com/watermilldedup/watermill-dedup/dedup/inbox"
	"github.com/watermilldedup/watermill-dedup/dedup/redisstore"
	"github.com/watermilldedup/watermill-dedup/dedup/sqlstore"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/internal/testenv/testdb"
)

func TestMain(m *testing.M) { testenv.Main(m) }

var (
	broker = testenv.Shared(testenv.StartRabbitMQ)
	binary = testenv.Shared(func(t testenv.TB) string { return testenv.Build(t, "./cmd/dedupctl") })
)

// ctl runs the real program.
type ctl struct {
	t   *testing.T
	env []string
}

func withStore(t *testing.T, url string) ctl { return ctl{t, []string{"DEDUP_STORE=" + url}} }
func withBroker(t *testing.T) ctl            { return ctl{t, []string{"DEDUP_AMQP=" + broker().URL()}} }

// run returns what the program printed, on both streams, given that it exits with code.
func (c ctl) run(code int, args ...string) string {
	c.t.Helper()
	cmd := exec.Command(binary(), args...)
	cmd.Env = append(os.Environ(), c.env...)
	out, _ := cmd.CombinedOutput()
	require.Equal(c.t, code, cmd.ProcessState.ExitCode(), "%v:\n%s", args, out)
	return string(out)
}

func (c ctl) json(value any, args ...string) {
	c.t.Helper()
	require.NoError(c.t, json.Unmarshal([]byte(c.run(0, append(args, "--json")...)), value))
}

func TestIncident(t *testing.T) {
	t.Parallel()
	server, registry := testenv.StartRedisWith(t, "redis-server", "--appendonly", "yes"), prometheus.NewRegistry()
	observer, err := dedupprom.New(registry)
	require.NoError(t, err)
	metric := func(outcome string) (n int) {
		families, _ := registry.Gather()
		for _, family := range families {
			for _, m := range family.GetMetric() {
				if family.GetName() == "dedup_outcomes_total" && m.GetLabel()[1].GetValue() == outcome {
					n += int(m.GetCounter().GetValue())
				}
			}
		}
		return n
	}
	guard := testenv.NewGuard(t, redisstore.New(server.Client(t), redisstore.Config{}), dedup.Config{Namespace: "billing", Observer: observer})
	c, err := consumer.New(consumer.Config{URL: broker().URL(), Guard: guard.Guard, RetryDelays: []time.Duration{10 * time.Millisecond}, Logger: guard.Log.Logger()})
	require.NoError(t, err)
	var effects, failures testenv.Ledger
	var mended atomic.Bool
	c.Handle("orders", func(msg *message.Message) error {
		if msg.UUID == "stuck" && !mended.Load() {
			failures.Add(msg.UUID)
			return errors.New("the card service said no")
		}
		effects.Add(msg.UUID)
		return nil
	})
	testenv.Start(t, c)
	broker().Publish(t, "orders", append(testenv.Orders(20, 2), amqp.Publishing{MessageId: "stuck", Body: []byte(`{"total":5}`)})...)
	testenv.AwaitCount(t, "the metric", 1, func() int { return metric("dead_lettered") })

	ctl := ctl{t, []string{"DEDUP_STORE=" + server.URL(), "DEDUP_AMQP=" + broker().URL()}}
	assert.Regexp(t, `MEND +queue orders.dead +1 parked\n.*dedupctl dead summary orders.*docs/dead-letters.md`, ctl.run(exitNo, "doctor", "orders"))
	assert.Regexp(t, `stuck +2 +20\d\d-\S+ +11 +the card service said no`, ctl.run(0, "dead", "list", "orders"))
	assert.Regexp(t, `(?s)reason +the card service said no.*routing_key +orders.*{"total":5}`, ctl.run(0, "dead", "show", "orders", "stuck"))
	assert.Regexp(t, "state +absent", ctl.run(exitNo, "key", "show", "billing", "orders", "stuck"))

	mended.Store(true)
	assert.Regexp(t, "would replay +1", ctl.run(0, "dead", "replay", "orders", "--all", "--dry-run"))
	assert.Zero(t, effects.Count("stuck"))
	assert.Regexp(t, "replayed +1", ctl.run(0, "dead", "replay", "orders", "stuck"))
	assert.Regexp(t, "not found +stuck", ctl.run(exitNo, "dead", "replay", "orders", "stuck"))
	guard.Events.Await(t, 41, dedup.Handled, dedup.Duplicate)
	assert.Regexp(t, "state +done\ntime left +2[34]h", ctl.run(0, "key", "show", "billing", "orders", "stuck"))
	ctl.run(0, "doctor", "orders")

	assert.Empty(t, effects.Doubled())
	assert.Equal(t, []int{21, 21, failures.Count("stuck"), 20, 1, 1},
		[]int{effects.Keys(), metric("handled"), metric("failed"), metric("duplicate"), metric("retried"), metric("dead_lettered")})
}

func TestKeysAndStatsOnEveryStore(t *testing.T) {
	t.Run("Redis", func(t *testing.T) {
		server := testenv.StartRedis(t)
		server.Admin.Set(t.Context(), "somebody:else", 1, 0)
		c := withStore(t, server.URL())
		c.env = append(c.env, "DEDUP_PREFIX=p*")
		exerciseKeys(t, c, redisstore.New(server.Client(t), redisstore.Config{Prefix: "p*"}))
	})
	t.Run("Cluster", func(t *testing.T) {
		t.Parallel()
		cluster := testenv.StartRedisCluster(t)
		exerciseKeys(t, withStore(t, "redis+cluster://"+cluster.Nodes[0].Addr), redisstore.New(cluster.Client(t), redisstore.Config{}))
		assert.Contains(t, withStore(t, cluster.Nodes[0].URL()).run(exitNo, "doctor"), "redis+cluster://")
	})
	t.Run("Sentinel", func(t *testing.T) {
		t.Parallel()
		servers := testenv.StartRedisSentinel(t)
		exerciseKeys(t, withStore(t, "redis+sentinel://"+servers.Sentinel.Addr+"?master_name=main"), redisstore.New(servers.Client(t), redisstore.Config{}))
	})
	testdb.Each(t, func(t *testing.T, d testdb.Database, db *sql.DB) {
		c := withStore(t, map[sqlstore.Dialect]string{
			sqlstore.Postgres: d.DSN(), sqlstore.MySQL: "mysql://root@" + d.Addr + "/" + d.Name, sqlstore.SQLite: "sqlite:" + d.DSN(),
		}[d.Dialect])
		testdb.Exec(t, db, "CREATE TABLE other (n INT)")
		assert.Contains(t, c.run(exitNo, "doctor"), "sqlstore.Schema")

		store, err := sqlstore.New(t.Context(), db, sqlstore.Config{Dialect: d.Dialect, PurgeInterval: -1})
		require.NoError(t, err)
		exerciseKeys(t, c, store)

		in, err := inbox.New(t.Context(), db, inbox.Config{Namespace: "n", Dialect: d.Dialect, PurgeInterval: -1})
		require.NoError(t, err)
		_, err = in.Do(t.Context(), dedup.Call{Key: "k"}, func(context.Context, *sql.Tx) ([]byte, error) { return []byte("ok"), nil })
		require.NoError(t, err)
		assert.Regexp(t, `(?s)done.*2 bytes`, c.run(0, "key", "show", "--inbox", "n", "", "k"))
		assert.Contains(t, c.run(0, "stats"), "dedup_inbox")
		c.run(0, "key", "forget", "--inbox", "n", "", "k")
		c.run(exitNo, "key", "show", "--inbox", "n", "", "k")
		c.run(0, "doctor")
	}, testdb.Plain)
}

func exerciseKeys(t *testing.T, c ctl, store dedup.Store) {
	ops := []dedup.Op{
		{Verb: dedup.Claim, ID: dedup.ID{Namespace: "n", Scope: "a:\x1b", Key: "live"}, Owner: dedup.Owner{1}, TTL: time.Hour},
		{Verb: dedup.Complete, ID: dedup.ID{Namespace: "n", Scope: "http", Key: deduphttp.RecordKey("ann", "POST", "/orders", "k")}, Owner: dedup.Owner{1}, TTL: time.Hour, Data: []byte("\x01\x01abc")},
	}
	for i := range 600 {
		ops = append(ops, dedup.Op{Verb: dedup.Complete, ID: dedup.ID{Namespace: "n", Scope: "orders", Key: fmt.Sprint(i)}, Owner: dedup.Owner{1}, TTL: time.Hour})
	}
	_, err := store.Apply(t.Context(), ops)
	require.NoError(t, err)

	var scopes []scopeStats
	c.json(&scopes, "stats")
	require.Len(t, scopes, 3)
	assert.Equal(t, []any{"a:\x1b", int64(1), "orders", int64(600)}, []any{scopes[0].Scope, scopes[0].Keys, scopes[2].Scope, scopes[2].Keys})
	assert.Greater(t, scopes[2].Bytes, int64(6000))

	var shown map[string]any
	c.json(&shown, "key", "show", "n", "http", "k", "--caller", "ann", "--path", "/orders")
	assert.Subset(t, shown, map[string]any{"state": "done", "result_bytes": 3.0})
	assert.InDelta(t, 3600, shown["seconds_left"], 120)

	assert.Contains(t, c.run(exitRefused, "key", "forget", "n", "a:\x1b", "live"), "--force")
	assert.Contains(t, c.run(0, "key", "show", "n", "a:\x1b", "live"), "claimed")
	c.run(0, "key", "forget", "n", "a:\x1b", "live", "--force")
	c.run(0, "key", "forget", "n", "orders", "7")
	c.run(exitNo, "key", "forget", "n", "orders", "7")
}

func TestDoctorSaysHowToMend(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedisWith(t, "redis-server", "--maxmemory-policy", "allkeys-lru", "--rename-command", "CONFIG", "hidden")
	out := withBroker(t).run(exitNo, "doctor", "--store", server.URL(), "typo")
	for _, fix := range []string{"maxmemory-policy to noeviction", "appendonly to yes", "Check its name"} {
		assert.Contains(t, out, fix)
	}
}

func TestLookingSpendsNothing(t *testing.T) {
	t.Parallel()
	c, queue := withBroker(t), testenv.Name(t)
	broker().Declare(t, queue+".dead", amqp.Table{"x-queue-type": "quorum", "x-delivery-limit": 1})
	const hostile = "\x1b]0;title\a\u009b2J\u202e\r\n"
	broker().Publish(t, queue+".dead", append(testenv.Orders(120, 1), amqp.Publishing{
		MessageId: "id" + hostile, Body: []byte(hostile + "\xff"), UserId: "guest", Headers: amqp.Table{hostile: hostile, "x-dedup-attempts": "1", "x-dedup-reason": hostile},
	})...)
	for range 2 {
		for _, args := range [][]string{{"list", queue}, {"show", queue, "id" + hostile}, {"replay", queue, "--all", "--dry-run"}} {
			for _, format := range []string{"--json=false", "--json"} {
				out := c.run(0, append([]string{"dead", format}, args...)...)
				assert.False(t, strings.ContainsAny(out, "\x1b\a\u009b\u202e"), "%q", out)
			}
		}
		assert.Contains(t, c.run(exitFailed, "dead", "replay", queue, "--all"), "no queue took", "there is no queue to replay to")
	}

	var letters []letter
	c.json(&letters, "dead", "show", queue, "id"+hostile)
	assert.Equal(t, []byte(hostile+"\xff"), letters[0].BinaryBody)
	assert.Equal(t, "guest", letters[0].Properties["user_id"])
	for _, d := range broker().Take(t, queue+".dead", 121) {
		require.False(t, d.Redelivered)
	}
	assert.Zero(t, broker().Depth(t, queue+".dead"))
}

func TestInterruptedReplayLosesNothing(t *testing.T) {
	t.Parallel()
	c, queue := withBroker(t), testenv.Name(t)
	broker().Declare(t, queue, nil)
	broker().Declare(t, queue+".dead", testenv.Quorum())
	broker().Publish(t, queue+".dead", testenv.Orders(1000, 1)...)
	for _, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGINT} {
		proxy := testenv.StartProxy(t, broker().Addr)
		proxy.Frozen.Store(true)
		replay := testenv.Run(t, &testenv.Process{Path: binary(), Args: []string{"dead", "replay", queue, "--all", "--amqp", testenv.AMQPURL(proxy.Addr)}})
		proxy.LoseReply(func(request []byte) bool { // as a way to strike while copies are on the wire
			if bytes.Contains(request, []byte("order")) {
				replay.Signal(signal)
				return true
			}
			return false
		})
		proxy.Frozen.Store(false)
		assert.NotZero(t, replay.Wait(time.Minute))
	}
	testenv.AwaitCount(t, "returned messages", 1000, func() int { return broker().Depth(t, queue, queue+".dead") })
	assert.Regexp(t, `^replayed +\d+\n$`, c.run(0, "dead", "replay", queue, "--all"), "no progress bar, as this is no terminal")

	var got testenv.Ledger
	for _, d := range broker().Take(t, queue, broker().Depth(t, queue)) {
		got.Add(d.MessageId)
	}
	assert.Equal(t, 1000, got.Keys())
	assert.Zero(t, broker().Depth(t, queue+".dead"))
}

func TestMistakesAreExplainedWithoutPasswords(t *testing.T) {
	t.Parallel()
	nobody := testenv.Addr(t)
	locked := testenv.StartRedisWith(t, "redis-server", "--requirepass", "right")
	for _, test := range []struct {
		code int
		want string
		args []string
	}{
		{0, "Exit codes", nil},
		{exitUsage, "DEDUP_STORE", []string{"stats"}},
		{exitUsage, "DEDUP_AMQP", []string{"dead", "list", "q"}},
		{exitUsage, "IDs or --all", []string{"dead", "replay", "q"}},
		{exitUsage, "unexpected argument", []string{"stats", "redis://:hunter2@" + nobody}},
		{exitUsage, "must start with", []string{"stats", "--store", "root:hunter2@tcp(" + nobody + ")/db"}},
		{exitUsage, "percent-encode", []string{"stats", "--store", "redis://:hunter2%@" + nobody}},
		{exitUsage, "percent-encode", []string{"stats", "--store", "postgres://localhost:1/hunter2@" + nobody}},
		{exitUsage, "percent-encode", []string{"doctor", "--amqp", "amqp://u:hunter2 @" + nobody}},
		{exitFailed, "WRONGPASS", []string{"key", "show", "n", "s", "k", "--store", "redis://:hunter2@" + locked.Addr}},
		{exitFailed, "refused", []string{"stats", "--store", "postgres://u:hunter2@" + nobody + "/db"}},
		{exitFailed, "refused", []string{"stats", "--store", "mysql://u:hunter2@" + nobody + "/db"}},
		{exitFailed, "no such file", []string{"stats", "--store", "sqlite:" + t.TempDir() + "/typo.db"}},
		{exitNo, "Check --amqp", []string{"doctor", "--amqp", "amqp://u:hunter2@" + nobody}},
		{exitNo, "no queue typo.dead", []string{"dead", "list", "typo", "--amqp", broker().URL()}},
	} {
		out := ctl{t: t}.run(test.code, test.args...)
		assert.Contains(t, out, test.want)
		assert.NotContains(t, out, "hunter2")
	}
}
