package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/redisstore"
	"github.com/watermilldedup/watermill-dedup/internal/redisinfo"
	"github.com/watermilldedup/watermill-dedup/internal/rediskey"
)

// scanPage is small enough that Redis serves its other clients between pages.
const scanPage = 500

// bucketPage is smaller still, as buckets are read whole.
const bucketPage = 32

type redisBackend struct {
	redis.UniversalClient
	prefix string
}

func openRedis(url, topology, prefix string) (backend, error) {
	logging.Disable()
	switch topology {
	case "":
		if options, err := redis.ParseURL(url); err == nil {
			return &redisBackend{redis.NewClient(options), prefix}, nil
		}
	case "cluster":
		if options, err := redis.ParseClusterURL(url); err == nil {
			return &redisBackend{redis.NewClusterClient(options), prefix}, nil
		}
	case "sentinel":
		options, err := redis.ParseFailoverURL(url)
		if err == nil && options.MasterName == "" {
			return nil, exit(exitUsage, "a Sentinel URL needs ?master_name=NAME")
		} else if err == nil {
			return &redisBackend{redis.NewFailoverClient(options), prefix}, nil
		}
	}
	return nil, errBadURL
}

func (b *redisBackend) records(context.Context) (dedup.Store, error) {
	return redisstore.New(b.UniversalClient, redisstore.Config{Prefix: b.prefix, Logger: quiet}), nil
}

func (b *redisBackend) scan(ctx context.Context, visit func(scopeStats)) error {
	return redisinfo.EachMaster(ctx, b.UniversalClient, func(ctx context.Context, server redis.UniversalClient) error {
		for cursor := uint64(0); ; {
			keys, next, err := server.Scan(ctx, cursor, "", scanPage).Result()
			if err != nil {
				return err
			}
			if err := b.count(ctx, server, keys, visit); err != nil || next == 0 {
				return err
			}
			cursor = next
		}
	})
}

// count visits the records and the buckets among keys.
func (b *redisBackend) count(ctx context.Context, server redis.UniversalClient, keys []string, visit func(scopeStats)) error {
	pipe, sizes := server.Pipeline(), map[string]*redis.IntCmd{}
	var buckets []string
	for _, key := range keys {
		if _, ours := rediskey.Decode(b.prefix, key); ours {
			sizes[key] = pipe.MemoryUsage(ctx, key)
			if rediskey.IsBucket(key) {
				buckets = append(buckets, key)
			}
		}
	}
	if _, err := pipe.Exec(ctx); err != nil && !errors.Is(err, redis.Nil) {
		return err
	}
	live, err := countLive(ctx, server, buckets)
	if err != nil {
		return err
	}
	for key, size := range sizes {
		if size.Err() != nil { // It has just expired.
			continue
		}
		id, _ := rediskey.Decode(b.prefix, key)
		found := scopeStats{Store: "redis", Namespace: id.Namespace, Scope: id.Scope, Keys: 1, Bytes: size.Val()}
		if n, isBucket := live[key]; isBucket {
			found.Store, found.Keys = "redis-compact", n
		}
		visit(found)
	}
	return nil
}

// countLive returns how many keys each bucket remembers.
func countLive(ctx context.Context, server redis.UniversalClient, buckets []string) (map[string]int64, error) {
	live := map[string]int64{}
	for page := range slices.Chunk(buckets, bucketPage) {
		pipe := server.Pipeline()
		values, ttls := make([]*redis.StringCmd, len(page)), make([]*redis.DurationCmd, len(page))
		for i, key := range page {
			values[i], ttls[i] = pipe.Get(ctx, key), pipe.PTTL(ctx, key)
		}
		if _, err := pipe.Exec(ctx); err != nil && !errors.Is(err, redis.Nil) {
			return nil, err
		}
		for i, key := range page {
			live[key] = rediskey.CountLive([]byte(values[i].Val()), ttls[i].Val())
		}
	}
	return live, nil
}

func (b *redisBackend) check(ctx context.Context, r *report) {
	const reach = "Check --store: the address, the password, and that the user may run INFO."
	err := redisinfo.EachMaster(ctx, b.UniversalClient, func(ctx context.Context, server redis.UniversalClient) error {
		info, err := redisinfo.Read(ctx, server)
		if err != nil {
			return err
		}
		name := "Redis :" + info["tcp_port"]
		r.check(name+" version", atLeast(info["redis_version"], 6, 2), info["redis_version"], "Upgrade to Redis 6.2 or later.")
		policy, evicts := info.Evicts()
		r.check(name+" eviction", !evicts, policy, "Set maxmemory-policy to noeviction: evicted work runs again.")
		r.check(name+" persistence", info["aof_enabled"] == "1", "aof_enabled:"+info["aof_enabled"], "Set appendonly to yes: a restart forgets completed work.")
		used, _ := strconv.ParseFloat(info["used_memory"], 64)
		limit, _ := strconv.ParseFloat(info["maxmemory"], 64)
		r.check(name+" memory", limit == 0 || used < 0.9*limit, fmt.Sprintf("%s used, maxmemory %s", info["used_memory_human"], info["maxmemory_human"]),
			"Raise maxmemory or shorten the retention: when Redis is full, work is held.")
		if info["cluster_enabled"] == "1" {
			_, isCluster := b.UniversalClient.(*redis.ClusterClient)
			r.check(name+" topology", isCluster, "a node of a cluster", "Use a redis+cluster:// URL, and a cluster client in the service.")
			if !isCluster {
				return nil // Most keys belong to other nodes.
			}
		}
		r.check(name+" role", info["role"] != "slave", info["role"], usePrimary)
		b.checkWrites(ctx, server, name, r)
		return nil
	})
	r.attempt("Redis connection", err, reach)
}
