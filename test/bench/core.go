package main

import (
	"context"
	"fmt"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/token"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

func noop(*message.Message) ([]*message.Message, error) { return nil, nil }

func deduplicator(r recipe) message.HandlerMiddleware {
	return (&middleware.Deduplicator{
		KeyFactory: func(msg *message.Message) (string, error) { return msg.UUID, nil }, Repository: lossy{r}, Timeout: time.Minute,
	}).Middleware
}

func claimThenComplete(r recipe) message.HandlerFunc {
	done := []byte("done")
	return func(msg *message.Message) ([]*message.Message, error) {
		if owner := newOwner(); r.claim(msg.UUID, owner) {
			r.complete(msg.UUID, owner, done)
		}
		return nil, nil
	}
}

func (b *bench) handle(callers, duplicates int, h message.HandlerFunc) func() result {
	ids := newKeys(duplicates)
	return func() result {
		ctx, cancel := context.WithCancel(ctx) // as a subscriber's messages have
		defer cancel()
		return b.load(callers, 1, func() { must(h(message.NewMessageWithContext(ctx, ids.next(), nil))) })()
	}
}

func guarded(scope *testenv.Scope, store backend, config dedup.Config) message.HandlerFunc {
	return store.guard(scope, config).MiddlewareWith(dedup.MiddlewareConfig{Scope: "orders"})(noop)
}

func (b *bench) middleware() {
	type variant struct {
		store               kind
		callers, duplicates int
		floor, lossyFloor   float64
		cache               int
	}
	variants := []variant{
		{single, 256, 0, 4, 1.5, 0}, {single, 16, 0, 1.5, 0, 0}, {single, 4, 0, 0, 0, 0}, {single, 1, 0, 0.95, 0, 0},
		{single, 256, 50, 0, 0, 0}, {single, 256, 99, 0, 0, 0}, {single, 256, 99, 0, 0, 100_000}, {single, 256, 100, 0, 0, 0},
		{distant, 256, 0, 0, 0, 0}, {distant, 16, 0, 0, 0, 0}, {postgres, 1, 0, 0, 0, 0}, {mariadb, 1, 0, 0, 0, 0},
	}
	for _, store := range others {
		if store.name != memory.name { // That one has rows of its own.
			variants = append(variants, variant{store: store, callers: 256, floor: map[string]float64{postgres.name: 3, mariadb.name: 3}[store.name]})
		}
	}
	for _, v := range variants {
		name := fmt.Sprintf("middleware, %s, %s", v.store.name, callersName(v.callers))
		if v.duplicates == 100 {
			name += ", one hot key"
		} else if v.duplicates > 0 {
			name += fmt.Sprintf(", %d%% duplicates", v.duplicates)
		}
		if v.cache > 0 {
			name += ", cache on"
		}
		b.compare(name, func(scope *testenv.Scope) (func() result, []side) {
			store := v.store.open(scope)
			sides := []side{baseline("claim, then complete", v.floor, store.tuned(func(r recipe) func() result {
				return b.handle(v.callers, v.duplicates, claimThenComplete(r))
			})...)}
			if v.duplicates == 0 && v.store.name == single.name {
				sides = append(sides, baseline("Deduplicator (lossy)", v.lossyFloor, store.tuned(func(r recipe) func() result {
					return b.handle(v.callers, 0, deduplicator(r)(noop))
				})...))
			}
			return b.handle(v.callers, v.duplicates, guarded(scope, store, dedup.Config{CacheSize: v.cache})), sides
		})
	}
}

func (b *bench) do() {
	measure := func(k kind, callers, size int) {
		b.compare(fmt.Sprintf("Do, %s, %s, %s result, 50%% duplicates", k.name, callersName(callers), bytesName(size)), func(scope *testenv.Scope) (func() result, []side) {
			store, data, ids := k.open(scope), document(size), newKeys(50)
			guard, work := store.guard(scope, dedup.Config{}), func(context.Context) ([]byte, error) { return data, nil }
			return b.load(callers, 1, func() { must(guard.Do(ctx, dedup.Call{Scope: "orders", Key: ids.next()}, work)) }),
				[]side{baseline("claim, then complete or get", 0, store.tuned(func(r recipe) func() result {
					ids := newKeys(50)
					return b.load(callers, 1, func() {
						if key, owner := ids.next(), newOwner(); r.claim(key, owner) {
							r.complete(key, owner, data)
						} else {
							r.get(key)
						}
					})
				})...)}
		})
	}
	measure(single, 256, 100)
	measure(single, 16, 10_000)
	measure(single, 16, 1_000_000)
	for _, store := range others {
		measure(store, 256, 100)
	}
}

func (b *bench) tokens() {
	for _, k := range append([]kind{single}, others...) {
		b.compare("token issued and redeemed, "+k.name+", 256 callers", func(scope *testenv.Scope) (func() result, []side) {
			store := k.open(scope)
			issuer := must(token.New(store.guard(scope, dedup.Config{}), token.Config{Purpose: "checkout"}))
			return b.load(256, 1, func() {
					check(issuer.Redeem(ctx, "ann", must(issuer.Issue(ctx, "ann")), func(context.Context) error { return nil }))
				}), []side{baseline("put, then delete (lossy)", 0, store.tuned(func(r recipe) func() result {
					ids, caller := newKeys(0), []byte("ann")
					return b.load(256, 1, func() {
						key := ids.next()
						r.put(key, caller)
						r.take(key)
					})
				})...)}
		})
	}
}
