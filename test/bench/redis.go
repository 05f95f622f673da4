package main

import (
	"fmt"
	"strconv"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/redis/go-redis/v9"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/redisstore"
	"github.com/watermilldedup/watermill-dedup/internal/redisinfo"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

var fillScript = redis.NewScript(`for i = ARGV[1], ARGV[2] do
  redis.call('SET', ARGV[3] .. redis.sha1hex(i):sub(1, 36), '7301', 'EX', 86400)
end return 1`)

func (b *bench) redisScale() {
	b.compare("middleware, Redis, 256 callers, 10 million stored", func(scope *testenv.Scope) (func() result, []side) {
		filled := func(n int) backend {
			server := testenv.StartRedis(scope)
			for i := 0; i < n; i += few {
				check(fillScript.Run(ctx, server.Admin, nil, i+1, i+few, prefix).Err())
			}
			return openRedis(scope, server.Addr)
		}
		large := filled(many)
		return b.handle(256, 0, guarded(scope, large, dedup.Config{})), []side{
			baseline(fewName, 0, b.handle(256, 0, guarded(scope, filled(few), dedup.Config{}))),
			baseline("claim, then complete", 0, large.tuned(func(r recipe) func() result { return b.handle(256, 0, claimThenComplete(r)) })...),
		}
	})

	b.compare("middleware, compact Redis, 256 callers, 10 million stored", func(scope *testenv.Scope) (func() result, []side) {
		large := openCompact(scope, testenv.StartRedis(scope).Addr)
		completeKeys(large.store, many)
		return b.againstRecipe(scope, large, 256, 2)
	})
	for _, callers := range []int{256, 16, 1} {
		b.compare("middleware, compact Redis, "+callersName(callers), func(scope *testenv.Scope) (func() result, []side) {
			return b.againstRecipe(scope, openCompact(scope, testenv.StartRedis(scope).Addr), callers, 0)
		})
	}
}

func (b *bench) againstRecipe(scope *testenv.Scope, store backend, callers int, floor float64) (func() result, []side) {
	return b.handle(callers, 0, guarded(scope, store, dedup.Config{})), []side{
		baseline("claim, then complete", floor, store.tuned(func(r recipe) func() result { return b.handle(callers, 0, claimThenComplete(r)) })...),
	}
}

func openCompact(scope *testenv.Scope, addr string) backend {
	b := openRedis(scope, addr)
	b.store = redisstore.New(testenv.RedisClient(scope, addr), redisstore.Config{Compact: true})
	return b
}

// completeKeys completes n new keys.
func completeKeys(store dedup.Store, n int) {
	ids, ops := newKeys(0), make([]dedup.Op, 250)
	for range n / len(ops) {
		for i := range ops {
			ops[i] = dedup.Op{Verb: dedup.Complete, ID: dedup.ID{Namespace: "billing", Scope: "orders", Key: ids.next()}, Owner: dedup.Owner{1}, TTL: retention}
		}
		for _, reply := range must(store.Apply(ctx, ops)) {
			check(reply.Err)
		}
	}
}

// memory measures what done keys add to Redis.
func (b *bench) memory() {
	handled := func(open func(*testenv.Scope, string) backend) writer {
		return func(scope *testenv.Scope, addr string) func(string) {
			h := guarded(scope, open(scope, addr), dedup.Config{})
			return func(key string) { must(h(message.NewMessage(key, nil))) }
		}
	}
	asJSON := func(scope *testenv.Scope, addr string) func(string) {
		r := openRedis(scope, addr).recipes[0]
		return func(key string) {
			r.put(key, fmt.Appendf(nil, `{"status":"completed","completed_at":%q}`, time.Now().UTC().Format(time.RFC3339)))
		}
	}
	for _, v := range []struct {
		name, baseline string
		ours, theirs   writer
		count          int
		most           float64
	}{
		{"a done UUID key", "a JSON record", handled(openRedis), asJSON, 1_000_000, 150},
		{"a compact key, 100,000 stored", "ours without Compact", handled(openCompact), handled(openRedis), few, 48},
		{"a compact key, 1 million stored", "ours without Compact", handled(openCompact), handled(openRedis), 1_000_000, 32},
		{"a compact key, 10 million stored", "ours without Compact", handled(openCompact), handled(openRedis), many, 48},
	} {
		if name := "Redis memory for " + v.name; b.only.MatchString(name) {
			ours, theirs := bytesPerKey(v.ours, v.count), bytesPerKey(v.theirs, v.count)
			missed := map[bool]string{true: " **missed**"}[ours > v.most]
			b.add(row{text: fmt.Sprintf("| %s | %s | %.0f B | %.0f B | | at most %.0f B%s | | |\n", name, v.baseline, ours, theirs, v.most, missed)})
		}
	}
}

// writer returns a function that stores a done key on the server at addr.
type writer func(scope *testenv.Scope, addr string) func(key string)

// bytesPerKey is the growth of a new server's memory, once the writer has disconnected.
func bytesPerKey(w writer, count int) float64 {
	scope, clients := &testenv.Scope{}, &testenv.Scope{}
	defer scope.Close()
	server := testenv.StartRedis(scope)
	used := func() float64 {
		return must(strconv.ParseFloat(must(redisinfo.Read(ctx, server.Admin))["used_memory"], 64))
	}
	write, ids, before := w(clients, server.Addr), newKeys(0), used()
	var wg sync.WaitGroup
	for range 250 {
		wg.Go(func() {
			for range count / 250 {
				write(ids.next())
			}
		})
	}
	wg.Wait()
	clients.Close()
	time.Sleep(200 * time.Millisecond) // Redis frees their buffers.
	return (used() - before) / float64(count)
}
