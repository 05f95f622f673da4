package main

import (
	"cmp"
	"fmt"
	"regexp"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

type bench struct {
	only     *regexp.Regexp
	rounds   int
	length   time.Duration
	oursOnly bool
	rows     []row
}

// result is one run.
type result struct {
	rate     float64 // units a second
	p50, p99 time.Duration
	allocs   float64 // for each unit, in this process, the harness's included
}

// side is one way to do the work. If it has several tunings, the fastest in a
// trial run is the one that is measured.
type side struct {
	name    string
	floor   float64 // the least that ours should be, as a multiple of this side
	tunings []func() result
}

func baseline(name string, floor float64, tunings ...func() result) side {
	return side{name, floor, tunings}
}

// compare measures ours and each baseline in turns, and prints their medians.
// setUp is called only if the row is wanted.
func (b *bench) compare(name string, setUp func(*testenv.Scope) (ours func() result, baselines []side)) {
	if !b.only.MatchString(name) {
		return
	}
	scope := &testenv.Scope{}
	defer scope.Close()
	ours, baselines := setUp(scope)
	if b.oursOnly {
		baselines = nil
	}
	runs := []func() result{ours}
	ours() // a warm-up, as each baseline gets
	for _, s := range baselines {
		runs = append(runs, fastest(s.tunings))
	}

	results := make([][]result, len(runs))
	for round := range b.rounds {
		for n := range runs {
			i := (n + round) % len(runs)
			results[i] = append(results[i], runs[i]())
		}
	}
	for i, s := range baselines {
		b.add(row{work: name, baseline: s.name, floor: s.floor, ours: median(results[0]), theirs: median(results[i+1])})
	}
	if b.oursOnly {
		fmt.Printf("%s: %+v\n", name, median(results[0]))
	}
}

func fastest(tunings []func() result) (best func() result) {
	most := -1.0
	for _, run := range tunings {
		if rate := run().rate; rate > most {
			best, most = run, rate
		}
	}
	return best
}

func median(results []result) result {
	slices.SortFunc(results, func(a, b result) int { return cmp.Compare(a.rate, b.rate) })
	return results[len(results)/2]
}

// load returns a run in which callers call op, each as fast as it can.
func (b *bench) load(callers, unitsPerCall int, op func()) func() result {
	return func() result {
		var stop atomic.Bool
		var calls atomic.Int64
		samples := make([][]time.Duration, callers)
		var wg sync.WaitGroup
		allocs, start := mallocs(), time.Now()
		for caller := range callers {
			wg.Go(func() {
				n := 0
				for ; !stop.Load(); n++ {
					if (n+caller)%8 != 0 {
						op()
						continue
					}
					began := time.Now()
					op()
					samples[caller] = append(samples[caller], time.Since(began))
				}
				calls.Add(int64(n))
			})
		}
		time.Sleep(b.length)
		stop.Store(true)
		wg.Wait()

		units := float64(calls.Load()) * float64(unitsPerCall)
		r := result{rate: units / time.Since(start).Seconds()}
		r.allocs = (mallocs() - allocs) / units
		all := slices.Concat(samples...)
		slices.Sort(all)
		r.p50, r.p99 = all[len(all)/2], all[len(all)*99/100]
		return r
	}
}

// mallocs collects garbage, so that no run pays for another's, and counts allocations.
func mallocs() float64 {
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return float64(stats.Mallocs)
}
