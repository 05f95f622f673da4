package main

import (
	"fmt"
	"runtime/debug"
	"runtime/metrics"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/memstore"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

// memstore measures the default store, which is what the README starts with.
func (b *bench) memstore() {
	for _, callers := range []int{1, 16, 256} {
		b.compare("middleware, memory, "+callersName(callers), func(*testenv.Scope) (func() result, []side) {
			// Each run starts empty, so that neither side's collector scans the other's keys.
			ours := func() result {
				scope := &testenv.Scope{}
				defer scope.Close()
				return b.handle(callers, 0, guarded(scope, backend{store: memstore.New(memstore.Config{})}, dedup.Config{}))()
			}
			theirs := func() result {
				return b.handle(callers, 0, deduplicator(&mapRecipe{values: map[string][]byte{}})(noop))()
			}
			return ours, []side{baseline("Deduplicator (lossy)", 1, theirs)}
		})
	}

	const name, floor = "Peak process memory for 10 million UUID keys in memstore", 512
	if !b.only.MatchString(name) {
		return
	}
	scope := &testenv.Scope{}
	ours := fillMemory(guarded(scope, backend{store: memstore.New(memstore.Config{})}, dedup.Config{}))
	scope.Close()
	theirs := fillMemory(deduplicator(&mapRecipe{values: map[string][]byte{}})(noop))
	b.add(row{text: fmt.Sprintf("| %s | Deduplicator (lossy) | %d MiB | %d MiB | | at most %d MiB%s | slowest %s (%s) | |\n",
		name, ours.peakMiB, theirs.peakMiB, floor, map[bool]string{true: " **missed**"}[ours.peakMiB > floor], millis(ours.slowest), millis(theirs.slowest))})
}

type filling struct {
	peakMiB int64 // over what the process had before
	slowest time.Duration
}

// fillMemory gives h ten million new messages, and so their garbage too.
func fillMemory(h message.HandlerFunc) (f filling) {
	debug.FreeOSMemory()
	ids, before := newKeys(0), processMemory()
	for n := range many {
		msg, began := message.NewMessage(ids.next(), nil), time.Now()
		must(h(msg))
		f.slowest = max(f.slowest, time.Since(began))
		if n%1000 == 0 {
			f.peakMiB = max(f.peakMiB, (processMemory()-before)>>20)
		}
	}
	return f
}

// processMemory is what the Go runtime has taken from the system and not given back.
func processMemory() int64 {
	samples := []metrics.Sample{{Name: "/memory/classes/total:bytes"}, {Name: "/memory/classes/heap/released:bytes"}}
	metrics.Read(samples)
	return int64(samples[0].Value.Uint64() - samples[1].Value.Uint64())
}
