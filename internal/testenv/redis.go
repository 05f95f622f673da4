package testenv

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"
)

// Redis is a running Redis or Valkey server.
type Redis struct {
	*Process
	Addr string
	// Admin is a client for looking at the server and setting it up.
	Admin *redis.Client
}

// StartRedis starts Redis with no persistence.
func StartRedis(t TB) *Redis { return StartRedisWith(t, "redis-server") }

// StartRedisWith starts program with more command-line settings.
func StartRedisWith(t TB, program string, settings ...string) *Redis {
	t.Helper()
	return startRedis(t, Tool(t, program), Addr(t), settings...)
}

// StartOldestRedis starts Redis 6.2, the oldest that is supported.
func StartOldestRedis(t TB) *Redis {
	t.Helper()
	output := strings.TrimSpace(run(t, exec.Command(filepath.Join(Root(), "scripts", "tool"), "redis-server", "6.2")))
	path := output[strings.LastIndexByte(output, '\n')+1:] // An installation prints its progress first.
	return startRedis(t, path, Addr(t))
}

func startRedis(t TB, path, addr string, settings ...string) *Redis {
	t.Helper()
	dir := Dir(t)
	config := filepath.Join(dir, "server.conf")
	must(t, os.WriteFile(config, nil, 0o600))
	args := append([]string{config, "--bind", "127.0.0.1", "--port", Port(addr), "--dir", dir}, settings...)
	if !strings.Contains(strings.Join(settings, " "), "--sentinel") {
		args = append(args, "--save", "", "--repl-diskless-sync-delay", "0")
	}
	r := &Redis{Addr: addr}
	r.Admin = r.Client(t)
	r.Process = Run(t, &Process{Path: path, Args: args, Ready: r.ready})
	return r
}

func (r *Redis) ready() error {
	if err := Listening(r.Addr)(); err != nil {
		return err
	}
	if err := r.Admin.Ping(context.Background()).Err(); !redis.HasErrorPrefix(err, "NOAUTH") {
		return err
	}
	return nil
}

// URL returns the server's redis:// address.
func (r *Redis) URL() string { return "redis://" + r.Addr }

// Client returns a new client with default options.
func (r *Redis) Client(t TB) *redis.Client { return RedisClient(t, r.Addr) }

// RedisClient returns a client of addr that is closed when t ends.
func RedisClient(t TB, addr string) *redis.Client {
	client := redis.NewClient(&redis.Options{Addr: addr})
	t.Cleanup(func() { _ = client.Close() })
	return client
}

// The user that docs/redis.md tells operators to create.
const (
	RedisUser     = "dedup"
	RedisPassword = "PASSWORD"
)

// AddDocumentedUser runs the ACL command in docs/redis.md.
func (r *Redis) AddDocumentedUser(t TB) {
	t.Helper()
	page, err := os.ReadFile(filepath.Join(Root(), "docs", "redis.md"))
	must(t, err)
	var command []any
	for word := range strings.FieldsSeq(string(regexp.MustCompile(`(?m)^ACL SETUSER .*`).Find(page))) {
		command = append(command, word)
	}
	must(t, r.Admin.Do(context.Background(), command...).Err())
}

// Denials returns what the server's ACL has refused, apart from the commands with
// which go-redis introduces itself, and can do without.
func (r *Redis) Denials(t TB) (denied []string) {
	t.Helper()
	entries, err := r.Admin.ACLLog(context.Background(), 100).Result()
	must(t, err)
	for _, entry := range entries {
		if !strings.HasPrefix(entry.Object, "client") {
			denied = append(denied, entry.Object)
		}
	}
	return denied
}

// StartReplica starts a replica of r and waits until it acknowledges writes.
func (r *Redis) StartReplica(t TB) *Redis {
	replica := StartRedisWith(t, "redis-server", "--replicaof", "127.0.0.1", Port(r.Addr))
	r.awaitReplica(t)
	return replica
}

func (r *Redis) awaitReplica(t TB) {
	Await(t, time.Minute, "a replica", func() error {
		return expect(r.Admin.Info(context.Background(), "replication"), "state=online")
	})
}

func expect(cmd *redis.StringCmd, text string) error {
	if !strings.Contains(cmd.Val(), text) {
		return errors.Join(cmd.Err(), fmt.Errorf("no %q in %q", text, cmd.Val()))
	}
	return nil
}

// RedisCluster is a Redis Cluster of three masters.
type RedisCluster struct {
	Nodes []*Redis
}

// StartRedisCluster starts a cluster and waits until it serves every slot.
func StartRedisCluster(t TB) *RedisCluster {
	c, ctx := &RedisCluster{}, context.Background()
	for i := range 3 {
		node := c.join(t)
		c.Nodes = append(c.Nodes, node)
		must(t, node.Admin.ClusterAddSlotsRange(ctx, i*16384/3, (i+1)*16384/3-1).Err())
	}
	for _, node := range c.Nodes {
		Await(t, time.Minute, "the cluster", func() error { return expect(node.Admin.ClusterInfo(ctx), "cluster_state:ok") })
	}
	return c
}

func (c *RedisCluster) join(t TB) *Redis {
	node := StartRedisNode(t)
	for _, other := range c.Nodes {
		must(t, node.Admin.ClusterMeet(context.Background(), "127.0.0.1", Port(other.Addr)).Err())
	}
	return node
}

// StartRedisNode starts a server in cluster mode, with no slots.
func StartRedisNode(t TB) *Redis {
	// Redis 6.2 always puts the cluster's bus this far above its port. The bus is
	// kept within the range of [Addr], and reserved in the same way.
	const busOffset = 10000
	for range 100 {
		addr := Addr(t)
		port, _ := strconv.Atoi(Port(addr))
		if port >= 2*busOffset {
			continue
		}
		bus := fmt.Sprint("127.0.0.1:", port+busOffset)
		reservation, err := net.ListenPacket("udp", bus)
		if err != nil {
			continue
		}
		t.Cleanup(func() { _ = reservation.Close() })
		if Listening(bus)() != nil {
			return startRedis(t, Tool(t, "redis-server"), addr, "--cluster-enabled", "yes")
		}
	}
	t.Fatalf("testenv: no free pair of ports")
	return nil
}

// StartReplicas gives each master a replica.
func (c *RedisCluster) StartReplicas(t TB) (replicas []*Redis) {
	ctx := context.Background()
	for _, master := range c.Nodes {
		replica := c.join(t)
		Await(t, time.Minute, "a new node", func() error {
			return replica.Admin.ClusterReplicate(ctx, master.Admin.ClusterMyID(ctx).Val()).Err()
		})
		replicas = append(replicas, replica)
	}
	for _, master := range c.Nodes {
		master.awaitReplica(t)
	}
	// A client that asked a replica too soon would be told of some slots, or of none.
	for _, replica := range replicas {
		Await(t, time.Minute, "a replica's slots", func() error { return expect(replica.Admin.ClusterInfo(ctx), "cluster_slots_assigned:16384") })
	}
	return replicas
}

// Client returns a new client of the cluster.
func (c *RedisCluster) Client(t TB) *redis.ClusterClient {
	client := redis.NewClusterClient(&redis.ClusterOptions{Addrs: []string{c.Nodes[0].Addr, c.Nodes[1].Addr, c.Nodes[2].Addr}})
	t.Cleanup(func() { _ = client.Close() })
	return client
}

// MoveSlot migrates a slot and its keys from one master to another, as a
// resharding tool does.
func (c *RedisCluster) MoveSlot(slot int, from, to *Redis) error {
	ctx := context.Background()
	fromID, toID := from.Admin.ClusterMyID(ctx).Val(), to.Admin.ClusterMyID(ctx).Val()
	err := errors.Join(
		to.Admin.Do(ctx, "cluster", "setslot", slot, "importing", fromID).Err(),
		from.Admin.Do(ctx, "cluster", "setslot", slot, "migrating", toID).Err())
	for err == nil {
		keys := from.Admin.ClusterGetKeysInSlot(ctx, slot, 1).Val()
		if len(keys) == 0 {
			break
		}
		err = from.Admin.Migrate(ctx, "127.0.0.1", Port(to.Addr), keys[0], 0, 5*time.Second).Err()
	}
	for _, node := range append([]*Redis{to, from}, c.Nodes...) {
		err = errors.Join(err, node.Admin.Do(ctx, "cluster", "setslot", slot, "node", toID).Err())
	}
	return err
}

// RedisSentinel is a master and a replica, watched by one Sentinel.
type RedisSentinel struct {
	Master, Replica, Sentinel *Redis
}

// SentinelMaster is the name under which Sentinel knows the master.
const SentinelMaster = "main"

// StartRedisSentinel starts the three servers and waits until a failover could work.
func StartRedisSentinel(t TB) *RedisSentinel {
	s, ctx := &RedisSentinel{Master: StartRedis(t)}, context.Background()
	s.Replica = s.Master.StartReplica(t)
	s.Sentinel = StartRedisWith(t, "redis-server", "--sentinel")
	admin := s.Sentinel.Admin
	must(t, admin.Do(ctx, "sentinel", "monitor", SentinelMaster, "127.0.0.1", Port(s.Master.Addr), 1).Err())
	must(t, admin.Do(ctx, "sentinel", "set", SentinelMaster, "down-after-milliseconds", 2000, "failover-timeout", 3000).Err())
	Await(t, time.Minute, "Sentinel", func() error { return expect(admin.Info(ctx, "sentinel"), "slaves=1") })
	return s
}

// Client returns a new client that follows the master.
func (s *RedisSentinel) Client(t TB) *redis.Client {
	client := redis.NewFailoverClient(&redis.FailoverOptions{MasterName: SentinelMaster, SentinelAddrs: []string{s.Sentinel.Addr}})
	t.Cleanup(func() { _ = client.Close() })
	return client
}
