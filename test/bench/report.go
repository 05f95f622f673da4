package main

import (
	"fmt"
	"math"
	"time"
)

const tableHead = "| Work | Baseline | Ours /s | Baseline /s | Ratio | Floor | p50, p99 ms (baseline) | Allocations (baseline) |\n|---|---|--:|--:|--:|--:|--:|--:|\n"

type row struct {
	work, baseline string
	floor          float64
	ours, theirs   result
	text           string // for a row that is not a rate
}

func (r row) ratio() float64 { return r.ours.rate / r.theirs.rate }

func (r row) String() string {
	if r.text != "" {
		return r.text
	}
	floor, latency := "", ""
	if r.floor > 0 {
		floor = fmt.Sprintf("%g×", r.floor)
		if r.ratio() < r.floor {
			floor += " **missed**"
		}
	}
	if r.ours.p50 > 0 {
		latency = fmt.Sprintf("%s, %s (%s, %s)", millis(r.ours.p50), millis(r.ours.p99), millis(r.theirs.p50), millis(r.theirs.p99))
	}
	return fmt.Sprintf("| %s | %s | %s | %s | %.2f× | %s | %s | %.0f (%.0f) |\n",
		r.work, r.baseline, rate(r.ours.rate), rate(r.theirs.rate), r.ratio(), floor, latency, r.ours.allocs, r.theirs.allocs)
}

func rate(n float64) string {
	if n >= 10_000 {
		return fmt.Sprintf("%.0fk", n/1000)
	}
	return fmt.Sprintf("%.0f", n)
}

func millis(d time.Duration) string {
	ms := d.Seconds() * 1000
	return fmt.Sprintf("%.*f", max(0, 1-int(math.Floor(math.Log10(max(ms, 0.001))))), ms)
}

func (b *bench) add(r row) {
	b.rows = append(b.rows, r)
	fmt.Print(r)
}
