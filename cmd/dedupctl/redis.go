package main

import (
	"context"
	"errors"
	"fmt"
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

func (b *redisBackend) scan(ctx context.Context, visit func(string, dedup.ID, int64)) error {
	return redisinfo.EachMaster(ctx, b.UniversalClient, func(ctx context.Context, server redis.UniversalClient) error {
		for cursor := uint64(0); ; {
			keys, next, err := server.Scan(ctx, cursor, "", scanPage).Result()
			if err != nil {
				return err
			}
			pipe, sizes := server.Pipeline(), map[dedup.ID]*redis.IntCmd{}
			for _, key := range keys {
				if id, ours := rediskey.Decode(b.prefix, key); ours {
					sizes[id] = pipe.MemoryUsage(ctx, key)
				}
			}
			if _, err := pipe.Exec(ctx); err != nil && !errors.Is(err, redis.Nil) {
				return err
			}
			for id, size := range sizes {
				if size.Err() == nil { // or it has just expired
					visit("redis", id, size.Val())
				}
			}
			cursor = next
			if cursor == 0 {
				return nil
			}
		}
	})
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
