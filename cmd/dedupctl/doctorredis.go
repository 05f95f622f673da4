package main

import (
	"context"
	"crypto/rand"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/google/uuid"
	"github.com/redis/go-redis/v9"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/rediskey"
)

const (
	// trialLife is how long doctor's key outlives a doctor that is killed.
	trialLife = time.Minute
	// maxKeyDraws is ample to hit a server that has one of a cluster's 16,384 slots.
	maxKeyDraws = 500_000
)

func trialID() dedup.ID { return dedup.ID{Namespace: "dedupctl", Scope: "doctor", Key: rand.Text()} }

// checkWrites tries a key of its own on one master.
func (b *redisBackend) checkWrites(ctx context.Context, server redis.UniversalClient, name string, r *report) {
	id, found := b.idOn(ctx, server)
	if !found {
		r.skip(name+" writes", "it serves no slots")
		return
	}
	err := b.tryKey(ctx, id)
	if r.attempt(name+" writes", err, redisCure(err)) {
		b.checkCompact(ctx, server, rediskey.Encode(b.prefix, id), name, r)
	}
}

// checkCompact tries the commands that buckets need, on a key that does not exist
// and is not created. It is a fault to lack them only where Compact is in use.
func (b *redisBackend) checkCompact(ctx context.Context, server redis.UniversalClient, key, name string, r *report) {
	const script = `redis.call('TIME') redis.call('GETRANGE', KEYS[1], 0, 0) return redis.call('SETRANGE', KEYS[1], 0, '')`
	err := b.Eval(ctx, script, []string{key}).Err()
	if err != nil && !b.hasBuckets(ctx, server) {
		r.skip(name+" compact keys", "none were seen; Config.Compact would need +getrange +setrange +time")
		return
	}
	r.attempt(name+" compact keys", err, "Have an administrator run ACL SETUSER with +getrange +setrange +time: without them, work is held.")
}

// hasBuckets looks at a sample of the server's keys.
func (b *redisBackend) hasBuckets(ctx context.Context, server redis.UniversalClient) bool {
	keys, _ := server.Scan(ctx, 0, "", 10*scanPage).Val()
	return slices.ContainsFunc(keys, func(key string) bool {
		_, ours := rediskey.Decode(b.prefix, key)
		return ours && rediskey.IsBucket(key)
	})
}

// idOn returns a new ID whose key belongs to server.
func (b *redisBackend) idOn(ctx context.Context, server redis.UniversalClient) (dedup.ID, bool) {
	cluster, isCluster := b.UniversalClient.(*redis.ClusterClient)
	if !isCluster {
		return trialID(), true
	}
	for range maxKeyDraws {
		id := trialID()
		// If the key's server cannot be found, trying the key will say why.
		if master, err := cluster.MasterForKey(ctx, rediskey.Encode(b.prefix, id)); err != nil || master == server {
			return id, true
		}
	}
	return dedup.ID{}, false
}

// tryKey takes a record through its whole life, with the store that the service uses.
func (b *redisBackend) tryKey(ctx context.Context, id dedup.ID) error {
	key := rediskey.Encode(b.prefix, id)
	// Nothing is written until it is certain that it can be deleted.
	if err := b.Del(ctx, key).Err(); err != nil {
		return fmt.Errorf("DEL: %w", err)
	}
	defer b.Del(context.WithoutCancel(ctx), key)
	// The store needs EVAL only when the server lacks its script, as after a restart.
	if err := b.Eval(ctx, "return 1", []string{key}).Err(); err != nil {
		return fmt.Errorf("EVAL: %w", err)
	}
	store, err := b.records(ctx)
	if err != nil {
		return err
	}
	owner := dedup.Owner(uuid.New())
	for _, step := range []struct {
		name string
		verb dedup.Verb
	}{{"claim", dedup.Claim}, {"renew", dedup.Renew}, {"complete", dedup.Complete}, {"read", dedup.Read}, {"forget", dedup.Forget}} {
		replies, err := store.Apply(ctx, []dedup.Op{{Verb: step.verb, ID: id, Owner: owner, TTL: trialLife}})
		if err == nil {
			err = replies[0].Err
		}
		if err != nil {
			return fmt.Errorf("%s a key: %w", step.name, err)
		}
		if !replies[0].Applied && replies[0].Record.State != dedup.Done {
			return fmt.Errorf("%s a key: it had no effect", step.name)
		}
	}
	return nil
}

const usePrimary = "Point --store, and the service, at the primary, or use a redis+sentinel:// URL."

// redisCure goes by the error's text, as a script wraps the errors of its commands.
func redisCure(err error) string {
	says := func(text string) bool { return err != nil && strings.Contains(err.Error(), text) }
	switch {
	case says("READONLY"):
		return usePrimary
	case says("NOPERM"), says("ACL"), says("can't run this command"):
		return "Have an administrator run ACL SETUSER with +set +get +del +pexpire +pttl +eval +evalsha, and ~PREFIX:* for the store's prefix."
	case says("unknown command"):
		return "Enable that command: it has been renamed, or this service does not offer it."
	case says("OOM "):
		return "Raise maxmemory or shorten the retention."
	case says("NOREPLICAS"):
		return "Bring the replicas back, or lower min-replicas-to-write."
	case says("MISCONF"):
		return "Free the server's disk, or let it write there: it takes no writes while it cannot save."
	}
	return "Read the server's log: until it takes these commands, all work is held."
}
