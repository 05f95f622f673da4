package redisstore

import (
	"context"
	"crypto/rand"
	_ "embed"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"github.com/redis/go-redis/v9"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/rediskey"
)

var (
	//go:embed bucket.lua
	bucketSource string
	//go:embed compact.lua
	compactSource string

	compactScript = newScript(rulesSource + bucketSource + compactSource)
)

// bucketUse is what a step does about buckets. A claim, and a done record with data,
// always has a key of its own. A done record without data may instead be an entry in
// a bucket, which is in that key's slot, so that one script sees both.
type bucketUse uint8

const (
	ignoreBuckets  bucketUse = iota
	consultBuckets           // an entry counts as a done record
	fillBuckets              // and a completion without data makes one
)

// maxNamespaces bounds what a store remembers about notices. It asks Redis again
// about a namespace that it has dropped.
const maxNamespaces = 4096

// compactor decides what a store does about buckets. Every store has one, as one
// without Config.Compact must still see them. notice.go has how it learns to.
type compactor struct {
	client  redis.UniversalClient
	config  Config
	notices *lru.Cache[string, notice] // by namespace

	probe     sync.Once
	oneServer atomic.Bool // any script call reaches the server of all its keys
}

func newCompactor(client redis.UniversalClient, config Config) *compactor {
	notices, _ := lru.New[string, notice](maxNamespaces) // Only a size below 1 fails.
	return &compactor{client: client, config: config, notices: notices}
}

// apply performs steps, which have one namespace, by calling send.
func (c *compactor) apply(ctx context.Context, steps []step, send func(context.Context, []step)) {
	switch {
	case c.config.Compact:
		use, err := c.announce(ctx, steps)
		if err != nil {
			for _, step := range steps {
				step.reply.Err = err
			}
			return
		}
		send(ctx, using(use, steps))
	case rediskey.AllowsBuckets(c.config.Prefix):
		c.watch(ctx, steps, send)
	default:
		send(ctx, steps)
	}
}

func using(use bucketUse, steps []step) []step {
	for i := range steps {
		steps[i].buckets = use
	}
	return steps
}

// mayGather reports whether steps with this verb should share a script call. A claim
// expects to find nothing, which proves nothing if the server may be the wrong one.
func (c *compactor) mayGather(verb dedup.Verb) bool {
	return verb != dedup.Claim || c.oneServer.Load()
}

// args returns a call of compact.lua, with its first two words left blank.
func (c *compactor) args(steps []step) []any {
	first := steps[0]
	args := make([]any, 3+2*len(steps), 7+5*len(steps))
	args[2] = 2 * len(steps)
	args = append(args, verbNames[first.op.Verb], millis(first.op.TTL), first.buckets == fillBuckets, len(steps) == 1 || c.oneServer.Load())
	for i, step := range steps {
		args[3+2*i] = step.key
		args[4+2*i] = rediskey.Bucket(c.config.Prefix, step.op.ID, step.key)
		args = append(args, encode(claimedTag, step.op.Owner, nil), valueOf(step.op), rediskey.Fingerprint(step.key))
	}
	return args
}

// probeServers finds out whether the client has one server behind it. A sharding proxy
// spreads these keys, but sends the script to one shard, which cannot delete them all.
// If the probe fails, claims are only slower.
func (c *compactor) probeServers(ctx context.Context, namespace string) {
	keys := make([]string, 64)
	pipe := c.client.Pipeline()
	for i := range keys {
		keys[i] = fmt.Sprint(rediskey.Notice(c.config.Prefix, namespace), "-", rand.Text())
		pipe.Set(ctx, keys[i], "", 5*time.Second)
	}
	deleted := pipe.Eval(ctx, "return redis.call('DEL', unpack(KEYS))", keys)
	_, _ = pipe.Exec(ctx)
	c.oneServer.Store(deleted.Val() == int64(len(keys)))
}
