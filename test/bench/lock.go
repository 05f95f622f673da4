package main

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

const lockWaiters, lockHold = 64, 5 * time.Millisecond

// lock measures how much of the time a lock that many want is in use. Each Guard
// stands for a process.
func (b *bench) lock() {
	for _, processes := range []int{1, 4} {
		name := fmt.Sprintf("lock, Redis, %d waiters, 5 ms each", lockWaiters)
		if processes > 1 {
			name += fmt.Sprintf(", on %d Guards", processes)
		}
		b.compare(name, func(scope *testenv.Scope) (func() result, []side) {
			store := single.open(scope)
			guards := make([]*dedup.Guard, processes)
			for i := range guards {
				guards[i] = store.guard(scope, dedup.Config{})
			}
			ideal := func() result { return result{rate: 1 / lockHold.Seconds()} }
			return func() result { return takeTurns(guards) }, []side{baseline("the time that they hold it", 0.7, ideal)}
		})
	}
}

func takeTurns(guards []*dedup.Guard) result {
	hold := func(context.Context) error {
		time.Sleep(lockHold)
		return nil
	}
	var wg sync.WaitGroup
	allocs, start := mallocs(), time.Now()
	for i := range lockWaiters {
		wg.Go(func() { check(guards[i%len(guards)].Lock(ctx, dedup.Call{Key: "account-7"}, hold)) })
	}
	wg.Wait()
	rate := lockWaiters / time.Since(start).Seconds()
	return result{rate: rate, allocs: (mallocs() - allocs) / lockWaiters}
}
