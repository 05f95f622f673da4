package faults

import (
	"fmt"
	"regexp"
	"syscall"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/redisstore"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

func startDurableRedis(t testenv.TB) *testenv.Redis {
	return testenv.StartRedisWith(t, "redis-server", "--appendonly", "yes", "--appendfsync", "always")
}

// inBothForms runs test without Compact and with it, in parallel.
func inBothForms(t *testing.T, name string, test func(*testing.T, redisstore.Config)) {
	for name, compact := range map[string]bool{name: false, name + ", compact": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, redisstore.Config{Compact: compact})
		})
	}
}

func TestRedisFaults(t *testing.T) {
	down := func(d time.Duration) func(*testing.T, *testenv.Redis, *testenv.Proxy) {
		return func(_ *testing.T, server *testenv.Redis, _ *testenv.Proxy) {
			server.Kill()
			time.Sleep(d)
			server.Start()
		}
	}
	loseReplies := func(_ *testing.T, _ *testenv.Redis, proxy *testenv.Proxy) {
		// Each is a conditional SET, or a script call on a server that lacks it.
		claim, completion := regexp.MustCompile("\r\n(nx|claim)\r\n"), regexp.MustCompile("\r\n(ifeq|complete)\r\n")
		for range 10 {
			<-proxy.LoseReply(claim.Match)
			<-proxy.LoseReply(completion.Match)
		}
	}
	for name, test := range map[string]struct {
		lease  time.Duration // shorter than the fault, if set
		oldest bool          // whether to use Redis 6.2, on which every message needs the script
		fault  func(*testing.T, *testenv.Redis, *testenv.Proxy)
	}{
		"down for 15 s":                {fault: down(15 * time.Second)},
		"down for longer than a lease": {lease: 2 * time.Second, fault: down(5 * time.Second)},
		"restarts":                     {fault: down(0)},
		"hangs": {fault: func(_ *testing.T, server *testenv.Redis, _ *testenv.Proxy) {
			server.Signal(syscall.SIGSTOP)
			time.Sleep(8 * time.Second)
			server.Signal(syscall.SIGCONT)
		}},
		"forgets its scripts": {oldest: true, fault: func(t *testing.T, server *testenv.Redis, _ *testenv.Proxy) {
			for range 20 {
				require.NoError(t, server.Admin.ScriptFlush(t.Context()).Err())
				time.Sleep(50 * time.Millisecond)
			}
		}},
		"runs out of memory": {fault: func(t *testing.T, server *testenv.Redis, _ *testenv.Proxy) {
			require.NoError(t, server.Admin.ConfigSet(t.Context(), "maxmemory", "1").Err())
			time.Sleep(3 * time.Second)
			require.NoError(t, server.Admin.ConfigSet(t.Context(), "maxmemory", "0").Err())
		}},
		"loses replies":            {fault: loseReplies},
		"loses replies to scripts": {oldest: true, fault: loseReplies},
	} {
		inBothForms(t, name, func(t *testing.T, store redisstore.Config) {
			startRedis := startDurableRedis
			if test.oldest {
				startRedis = testenv.StartOldestRedis
			}
			server := startRedis(t)
			proxy := testenv.StartProxy(t, server.Addr)
			// With no read timeout, only the Guard's own bounds end a hang.
			client := redis.NewClient(&redis.Options{Addr: proxy.Addr, ReadTimeout: -1})
			t.Cleanup(func() { _ = client.Close() })
			s := startService(t, setting{client: client, store: store, lease: test.lease, work: func(msg *message.Message) {
				if msg.UUID == "5" { // one that is sure to be running when the fault comes
					select {
					case <-msg.Context().Done():
					case <-time.After(3 * time.Second):
					}
				}
			}})
			s.under(func() {
				calls, start := s.Events.Count(dedup.StoreCall), time.Now()
				test.fault(t, server, proxy)
				assert.Less(t, float64(s.Events.Count(dedup.StoreCall)-calls), 1000+400*time.Since(start).Seconds(), "a hot loop")
			})
			s.verify(test.lease > 0)
		})
	}
}

func TestClusterSlotsMoveUnderLoad(t *testing.T) {
	for _, replicas := range []int{0, 1} {
		inBothForms(t, fmt.Sprint(replicas, " replicas"), func(t *testing.T, store redisstore.Config) {
			cluster := testenv.StartRedisCluster(t)
			if replicas > 0 {
				cluster.StartReplicas(t)
			}
			// The prefix is a hash tag, so every key is in the slot that moves.
			store.Prefix, store.Replicas = "{moving}", replicas
			s := startService(t, setting{client: cluster.Client(t), store: store})
			slot := int(cluster.Nodes[0].Admin.ClusterKeySlot(t.Context(), "{moving}").Val())
			s.under(func() {
				for i := range 3 {
					from := slot*3/16384 + i
					require.NoError(t, cluster.MoveSlot(slot, cluster.Nodes[from%3], cluster.Nodes[(from+1)%3]))
					s.ledger.AwaitKeys(t, s.ledger.Keys()+20)
				}
			})
			s.verify(false)
		})
	}
}

func TestClusterLosesAMasterForAWhile(t *testing.T) {
	t.Parallel()
	inBothForms(t, "hangs", func(t *testing.T, store redisstore.Config) {
		cluster := testenv.StartRedisCluster(t)
		s := startService(t, setting{client: cluster.Client(t), store: store})
		s.under(func() {
			cluster.Nodes[1].Signal(syscall.SIGSTOP)
			time.Sleep(6 * time.Second)
			cluster.Nodes[1].Signal(syscall.SIGCONT)
		})
		s.verify(false)
	})
}

func TestSentinelFailsOverUnderLoad(t *testing.T) {
	t.Parallel()
	inBothForms(t, "one replica", func(t *testing.T, store redisstore.Config) {
		servers := testenv.StartRedisSentinel(t)
		store.Replicas = 1
		s := startService(t, setting{client: servers.Client(t), store: store})
		s.under(func() {
			servers.Master.Kill()
			testenv.Await(t, time.Minute, "the failover", func() error { return servers.Replica.Admin.Set(t.Context(), "probe", 1, 0).Err() })
			servers.Replica.StartReplica(t) // without one, work is held
		})
		s.verify(false)
	})
}
