package redisstore

import (
	"context"
	"errors"
	"slices"
	"strconv"
	"sync/atomic"

	"github.com/redis/go-redis/v9"
)

var (
	errShardDown   = errors.New("redisstore: a shard of the Ring is down")
	errRingChanged = errors.New("redisstore: SetAddrs has changed the Ring's shards, so done work would look new; " +
		"set them back, or stop the service, move the keys to their new shards, and start it with the new RingOptions.Addrs")
)

// ringClient is a *redis.Ring, or a struct that embeds one.
type ringClient interface {
	Options() *redis.RingOptions
	GetShardClients() []*redis.Client
	GetShardClientForKey(key string) (*redis.Client, error)
}

// ring holds a Ring to the shards with which it was first seen whole. When one
// comes or goes, the Ring gives keys to other servers, where done work looks new.
type ring struct {
	client ringClient
	whole  atomic.Pointer[layout]
}

// layout is where a Ring sends keys at one moment.
type layout struct {
	shards []*redis.Client // those that are up
	addrs  []string        // theirs, sorted
	// homes has the addresses of some sample keys. Keys go by the shards' names,
	// which a Ring does not tell, so only this shows that a name has changed.
	homes [64]string
}

func (r *ring) layout() *layout {
	l := &layout{shards: r.client.GetShardClients()}
	for _, shard := range l.shards {
		l.addrs = append(l.addrs, shard.Options().Addr)
	}
	slices.Sort(l.addrs)
	for i := range l.homes {
		if shard, err := r.client.GetShardClientForKey(strconv.Itoa(i)); err == nil {
			l.homes[i] = shard.Options().Addr
		}
	}
	return l
}

// check fails unless keys are where they were. A nil ring always passes.
func (r *ring) check() error {
	if r == nil {
		return nil
	}
	now, whole := r.layout(), r.whole.Load()
	switch {
	case whole == nil && len(now.shards) < max(len(r.client.Options().Addrs), 1):
		return errors.New("redisstore: the Ring has no shards, or fewer than RingOptions.Addrs; one is down, or SetAddrs has removed it")
	case whole == nil, now.homes == whole.homes && slices.Equal(now.addrs, whole.addrs):
		r.whole.Store(now) // A shard that was set back has a new client.
		return nil
	case len(now.shards) < len(whole.shards) && !slices.ContainsFunc(whole.shards, removed):
		return errShardDown
	}
	return errRingChanged
}

// removed reports whether the Ring has closed a shard's client, which it does not
// do for one that is only down. The context has ended, so nothing is sent.
func removed(shard *redis.Client) bool {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return errors.Is(shard.Ping(ctx).Err(), redis.ErrClosed)
}
