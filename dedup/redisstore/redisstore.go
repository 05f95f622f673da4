// Package redisstore keeps records in Redis 6.2 or later, or Valkey: one
// server, Sentinel, Cluster or Ring. Keys read dedup:<namespace>:<scope>:<key>.
//
// Run Redis with maxmemory-policy noeviction and append-only persistence. What
// it evicts, or loses in a restart or failover, can run a second time.
package redisstore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/redisinfo"
	"github.com/watermilldedup/watermill-dedup/internal/rediskey"
)

// Config adjusts a [Store]. The zero value is ready to use.
type Config struct {
	// Prefix starts every key. Default "dedup".
	Prefix string
	// Compact keeps a done key that has no result in about a quarter of the memory,
	// for more of Redis's CPU. Stores with and without it may run side by side, as each
	// sees the other's keys. Release 0a1ef39 does not see compact keys, so replace it
	// everywhere first. Redis must allow GETRANGE, SETRANGE and TIME. Default false.
	Compact bool
	// Replicas is how many replicas must have a write before it counts, which
	// narrows what a failover can lose. Without that many, work is held.
	// A Cluster or Ring client must not be hidden behind an interface. Default 0.
	Replicas int
	// ReplicaTimeout is how long one batch waits for Replicas. Default 1 s.
	ReplicaTimeout time.Duration
	// Logger is warned, once, of an eviction policy. Default slog.Default().
	Logger *slog.Logger
}

// Store is a [dedup.Store] on Redis. A batch takes one round trip.
type Store struct {
	client     redis.UniversalClient
	cluster    clusterClient // client, if it is a Cluster's
	ring       *ring         // nil unless client is a Ring
	config     Config
	compact    *compactor
	invalid    error
	sharded    atomic.Bool // scripts must have one key each
	noSetNXGet atomic.Bool // claims need the script, as on Redis 6.2
	noSetIfEq  atomic.Bool // completions need it, as before Redis 8.4 and Valkey 8.1
	checked    atomic.Bool // the eviction policy has been looked at
}

// clusterClient is a *redis.ClusterClient, or a struct that embeds one.
type clusterClient interface {
	MasterForKey(ctx context.Context, key string) (*redis.Client, error)
	ReloadState(ctx context.Context)
}

// New returns a Store that uses client, and never closes it.
func New(client redis.UniversalClient, config Config) *Store {
	config.Prefix = cmp.Or(config.Prefix, rediskey.DefaultPrefix)
	config.ReplicaTimeout = cmp.Or(config.ReplicaTimeout, time.Second)
	config.Logger = cmp.Or(config.Logger, slog.Default())
	s := &Store{client: client, config: config, compact: newCompactor(client, config)}
	switch known := client.(type) {
	case nil:
		s.invalid = errors.New("redisstore: the client is nil")
	case clusterClient:
		s.cluster = known
		s.sharded.Store(true)
	case ringClient:
		s.ring = &ring{client: known}
		s.sharded.Store(true)
		_ = s.ring.check() // This notes its shards. If one is down, Apply says so.
	default:
		if config.Replicas > 0 && routesByKey(client) {
			s.invalid = errors.New("redisstore: Config.Replicas cannot find a key's server through this wrapper; " +
				"pass the *redis.ClusterClient or *redis.Ring that it wraps, and trace that with AddHook")
		}
	}
	if config.Replicas < 0 || config.ReplicaTimeout < time.Millisecond {
		s.invalid = errors.New("redisstore: Config.Replicas must not be negative, and Config.ReplicaTimeout must be at least 1ms")
	}
	if config.Compact && !rediskey.AllowsBuckets(config.Prefix) {
		s.invalid = errors.New(`redisstore: with Config.Compact, a "{" in Config.Prefix must open a hash tag, such as "{dedup}"`)
	}
	return s
}

// routesByKey reports whether client has several servers behind it. Such a client
// refuses a transaction without a key; any other runs it, and sends nothing.
func routesByKey(client redis.UniversalClient) bool {
	return client.Watch(context.Background(), func(*redis.Tx) error { return nil }) != nil
}

// Validate reports a mistake in what [New] was given. [dedup.New] calls it.
func (s *Store) Validate() error { return s.invalid }

// Bounded reports whether the client's own timeouts end a call to a server that hangs.
func (s *Store) Bounded() bool {
	short := func(timeout time.Duration) bool { return timeout > 0 && timeout <= 5*time.Second }
	client, ok := s.client.(*redis.Client)
	return ok && short(client.Options().ReadTimeout) && short(client.Options().WriteTimeout)
}

// Apply implements [dedup.Store].
func (s *Store) Apply(ctx context.Context, ops []dedup.Op) ([]dedup.Reply, error) {
	if err := cmp.Or(s.invalid, s.ring.check()); err != nil {
		return nil, err
	}
	replies := make([]dedup.Reply, len(ops))
	steps := make([]step, len(ops), len(ops)+1) // There is room to look for the notice.
	for i := range ops {
		steps[i] = step{op: &ops[i], reply: &replies[i], key: rediskey.Encode(s.config.Prefix, ops[i].ID)}
	}

	// A Guard's batch has one namespace, so this nearly always goes round once.
	for len(steps) > 0 {
		var first []step
		first, steps = cutNamespace(steps)
		s.compact.apply(ctx, first, s.send)
	}
	if len(ops) > 0 && replies[0].Err == nil && !s.checked.Load() && !s.checked.Swap(true) {
		s.warnOfEviction(ctx)
	}
	return replies, s.ring.check()
}

// cutNamespace separates the steps of the first one's namespace from the rest.
func cutNamespace(steps []step) (first, rest []step) {
	namespace := steps[0].op.ID.Namespace
	first = slices.DeleteFunc(steps, func(s step) bool {
		other := s.op.ID.Namespace != namespace
		if other {
			rest = append(rest, s)
		}
		return other
	})
	return first, rest
}

// send leaves each step's result in its reply.
func (s *Store) send(ctx context.Context, steps []step) {
	if s.config.Replicas > 0 && (s.cluster != nil || s.ring != nil) {
		s.applyByServer(ctx, steps)
	} else {
		s.applyOn(ctx, s.client, steps)
	}
	if s.cluster != nil && slices.ContainsFunc(steps, reachedReplica) {
		s.cluster.ReloadState(ctx) // The Guard will try again.
	}
}

// reachedReplica reports whether a script was refused a write by a former master. Such
// a node runs the scripts of a ReadOnly client, so no redirection tells it of the change.
func reachedReplica(s step) bool {
	return s.reply.Err != nil && strings.Contains(s.reply.Err.Error(), "READONLY")
}

// applyByServer sends each server its own pipeline, as WAIT covers only the
// writes of the connection that carries it.
func (s *Store) applyByServer(ctx context.Context, steps []step) {
	groups := map[*redis.Client][]step{}
	for _, step := range steps {
		server, err := s.serverOf(ctx, step.key)
		step.reply.Err = err
		if err == nil {
			groups[server] = append(groups[server], step)
		}
	}
	var wg sync.WaitGroup
	for server, group := range groups {
		wg.Go(func() { s.applyOn(ctx, server, group) })
	}
	wg.Wait()

	failed := func(s step) bool { return s.reply.Err != nil }
	if s.cluster != nil && slices.ContainsFunc(steps, failed) {
		s.cluster.ReloadState(ctx) // A slot may have moved, and the Guard will try again.
	}
}

func (s *Store) serverOf(ctx context.Context, key string) (*redis.Client, error) {
	if s.cluster != nil {
		return s.cluster.MasterForKey(ctx, key)
	}
	return s.ring.client.GetShardClientForKey(key)
}

// warnOfEviction stays silent if the server will not say.
func (s *Store) warnOfEviction(ctx context.Context) {
	var once sync.Once
	_ = redisinfo.EachMaster(ctx, s.client, func(ctx context.Context, server redis.UniversalClient) error {
		info, err := redisinfo.Read(ctx, server)
		if policy, evicts := info.Evicts(); evicts {
			once.Do(func() {
				s.config.Logger.Warn("redisstore: Redis may evict records, and their work would run again; set maxmemory-policy to noeviction",
					"policy", policy)
			})
		}
		return err
	})
}

// describe turns an error from Redis into one for a reply.
func describe(err error) error {
	if redis.HasErrorPrefix(err, "WRONGTYPE") {
		return errForeign
	}
	return fmt.Errorf("redisstore: %w", err)
}
