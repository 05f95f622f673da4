package main

import (
	"fmt"
	"strconv"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/redis/go-redis/v9"

	"github.com/watermilldedup/watermill-dedup/dedup"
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
}

// memory measures what a million done keys add to Redis.
func (b *bench) memory() {
	const name, count, floor = "Redis memory for a done UUID key", 1_000_000, 150
	if !b.only.MatchString(name) {
		return
	}
	perKey := func(writer func(*testenv.Scope, backend) func(key string)) float64 {
		scope := &testenv.Scope{}
		defer scope.Close()
		server := testenv.StartRedis(scope)
		used := func() float64 {
			return must(strconv.ParseFloat(must(redisinfo.Read(ctx, server.Admin))["used_memory"], 64))
		}
		write, ids, before := writer(scope, openRedis(scope, server.Addr)), newKeys(0), used()
		var wg sync.WaitGroup
		for range 250 {
			wg.Go(func() {
				for range count / 250 {
					write(ids.next())
				}
			})
		}
		wg.Wait()
		return (used() - before) / count
	}
	ours := perKey(func(scope *testenv.Scope, store backend) func(string) {
		h := guarded(scope, store, dedup.Config{})
		return func(key string) { must(h(message.NewMessage(key, nil))) }
	})
	theirs := perKey(func(_ *testenv.Scope, store backend) func(string) {
		return func(key string) {
			store.recipes[0].put(key, fmt.Appendf(nil, `{"status":"completed","completed_at":%q}`, time.Now().UTC().Format(time.RFC3339)))
		}
	})
	b.add(row{text: fmt.Sprintf("| %s | a JSON record | %.0f B | %.0f B | | at most %d B%s | | |\n", name, ours, theirs, floor, map[bool]string{true: " **missed**"}[ours > floor])})
}
