// Package redisinfo asks Redis servers about themselves through INFO, which
// hosted services allow where they forbid CONFIG.
package redisinfo

import (
	"context"
	"strings"

	"github.com/redis/go-redis/v9"
)

type visitor = func(context.Context, *redis.Client) error

// EachMaster calls fn, perhaps concurrently, for every server that holds keys. It
// knows a Cluster and a Ring by their methods, so they may be embedded in a struct.
func EachMaster(ctx context.Context, client redis.UniversalClient, fn func(context.Context, redis.UniversalClient) error) error {
	node := func(ctx context.Context, node *redis.Client) error { return fn(ctx, node) }
	switch client := client.(type) {
	case interface {
		ForEachMaster(context.Context, visitor) error
	}:
		return client.ForEachMaster(ctx, node)
	case interface {
		ForEachShard(context.Context, visitor) error
	}:
		return client.ForEachShard(ctx, node)
	}
	return fn(ctx, client)
}

// Info is the fields of an INFO reply.
type Info map[string]string

// Read returns one server's INFO.
func Read(ctx context.Context, server redis.UniversalClient) (Info, error) {
	text, err := server.Info(ctx).Result()
	info := Info{}
	for line := range strings.Lines(text) {
		if name, value, ok := strings.Cut(strings.TrimSpace(line), ":"); ok {
			info[name] = value
		}
	}
	return info, err
}

// Evicts returns the eviction policy, and whether it can drop records.
func (i Info) Evicts() (policy string, evicts bool) {
	policy = i["maxmemory_policy"]
	return policy, policy != "" && policy != "noeviction"
}
