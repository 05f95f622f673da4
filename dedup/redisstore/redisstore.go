// Package redisstore keeps records in Redis 7.0 or later, or Valkey: one
// server, Sentinel or Cluster. Keys read dedup:<namespace>:<scope>:<key>.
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
	// Replicas is how many replicas must have a write before it counts, which
	// narrows what a failover can lose. Without that many, work is held.
	// Default 0.
	Replicas int
	// ReplicaTimeout is how long one batch waits for Replicas. Default 1 s.
	ReplicaTimeout time.Duration
	// Logger is warned, once, of an eviction policy. Default slog.Default().
	Logger *slog.Logger
}

// Store is a [dedup.Store] on Redis. A batch takes one round trip.
type Store struct {
	client  redis.UniversalClient
	config  Config
	invalid error
	sharded atomic.Bool // scripts must have one key each
	checked atomic.Bool // the eviction policy has been looked at
}

// New returns a Store that uses client, and never closes it.
func New(client redis.UniversalClient, config Config) *Store {
	config.Prefix = cmp.Or(config.Prefix, rediskey.DefaultPrefix)
	config.ReplicaTimeout = cmp.Or(config.ReplicaTimeout, time.Second)
	config.Logger = cmp.Or(config.Logger, slog.Default())
	s := &Store{client: client, config: config}
	switch client.(type) {
	case nil:
		s.invalid = errors.New("redisstore: the client is nil")
	case *redis.ClusterClient, *redis.Ring:
		s.sharded.Store(true)
	}
	if config.Replicas < 0 || config.ReplicaTimeout < time.Millisecond {
		s.invalid = errors.New("redisstore: Config.Replicas must not be negative, and Config.ReplicaTimeout must be at least 1ms")
	}
	return s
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
	if err := cmp.Or(s.invalid, s.checkRing()); err != nil {
		return nil, err
	}
	replies := make([]dedup.Reply, len(ops))
	steps := make([]step, len(ops))
	for i := range ops {
		steps[i] = step{op: &ops[i], reply: &replies[i], key: rediskey.Encode(s.config.Prefix, ops[i].ID)}
	}

	if s.config.Replicas > 0 && s.sharded.Load() {
		s.applyByServer(ctx, steps)
	} else {
		s.applyOn(ctx, s.client, steps)
	}
	if len(ops) > 0 && replies[0].Err == nil && !s.checked.Load() && !s.checked.Swap(true) {
		s.warnOfEviction(ctx)
	}
	return replies, s.checkRing()
}

// checkRing fails while a Ring is short of a shard. It gives that shard's keys to
// the others, where done work would look new.
func (s *Store) checkRing() error {
	if ring, ok := s.client.(*redis.Ring); ok && ring.Len() < len(ring.Options().Addrs) {
		return errors.New("redisstore: a shard of the Ring is down")
	}
	return nil
}

// applyByServer sends each server its own pipeline, as WAIT covers only the
// writes of the connection that carries it.
func (s *Store) applyByServer(ctx context.Context, steps []step) {
	groups := map[redis.UniversalClient][]step{}
	for _, step := range steps {
		server, err := s.client, error(nil)
		switch client := s.client.(type) {
		case *redis.ClusterClient:
			server, err = client.MasterForKey(ctx, step.key)
		case *redis.Ring:
			server, err = client.GetShardClientForKey(step.key)
		}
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

	if cluster, ok := s.client.(*redis.ClusterClient); ok {
		for _, step := range steps {
			if step.reply.Err != nil {
				cluster.ReloadState(ctx) // its slot may have moved; the Guard will try again
				return
			}
		}
	}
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
	switch {
	case redis.HasErrorPrefix(err, "WRONGTYPE"):
		return errForeign
	case redis.HasErrorPrefix(err, "syntax error"):
		return fmt.Errorf("redisstore: Redis 7.0 or later is needed: %w", err)
	}
	return fmt.Errorf("redisstore: %w", err)
}
