package main

import (
	"fmt"
	"html"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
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

// write replaces the rows that were measured in performance.md, and draws the chart.
func (b *bench) write(docs string) {
	path := filepath.Join(docs, "performance.md")
	before, rest, _ := strings.Cut(string(must(os.ReadFile(path))), tableHead)
	table, after, _ := strings.Cut(rest, "\n\n")
	lines := slices.Collect(strings.Lines(table + "\n"))
	if b.only.String() == "" {
		lines = nil
	}
	for _, r := range b.rows {
		name := strings.Join(strings.SplitAfter(r.String(), "|")[:3], "")
		if i := slices.IndexFunc(lines, func(line string) bool { return strings.HasPrefix(line, name) }); i >= 0 {
			lines[i] = r.String()
		} else {
			lines = append(lines, r.String())
		}
	}
	check(os.WriteFile(path, []byte(before+tableHead+strings.Join(lines, "")+"\n"+after), 0o644))
	check(os.WriteFile(filepath.Join(docs, "performance.svg"), []byte(chart(lines)), 0o644))
}

// chart draws each ratio as a bar from 1×, on a scale of doublings.
func chart(lines []string) string {
	const one, doubling, height, top = 800, 46, 16, 44
	var body strings.Builder
	y := top
	for _, line := range lines {
		cells := strings.Split(strings.TrimPrefix(line, "| "), " | ")
		ratio, err := strconv.ParseFloat(strings.TrimSuffix(cells[4], "×"), 64)
		if err != nil { // the row is not a rate
			continue
		}
		end, colour := one+doubling*math.Log2(ratio), "#1b7f5c"
		if ratio < 1 {
			colour = "#c2410c"
		}
		fmt.Fprintf(&body, `<text x="8" y="%d">%s <tspan fill="#777">vs %s</tspan></text>`, y+11, html.EscapeString(cells[0]), html.EscapeString(cells[1]))
		fmt.Fprintf(&body, `<rect x="%.0f" y="%d" width="%.0f" height="12" fill="%s"/>`, min(one, end), y+1, max(1, math.Abs(end-one)), colour)
		fmt.Fprintf(&body, "<text x=\"%.0f\" y=\"%d\">%.2f×</text>\n", max(one, end)+4, y+11, ratio)
		y += height
	}
	var svg strings.Builder
	fmt.Fprintf(&svg, `<svg xmlns="http://www.w3.org/2000/svg" width="1130" height="%d" font-family="sans-serif" font-size="11">`, y+8)
	svg.WriteString(`<rect width="100%" height="100%" fill="white"/><text x="8" y="20" font-size="15">Throughput as a multiple of the baseline's</text>` + "\n")
	for power := -4; power <= 6; power++ {
		fmt.Fprintf(&svg, "<path d=\"M%d %dV%d\" stroke=\"#ddd\"/><text x=\"%[1]d\" y=\"%[4]d\" text-anchor=\"middle\">%g×</text>\n", one+power*doubling, top, y, top-6, math.Exp2(float64(power)))
	}
	return svg.String() + body.String() + "</svg>\n"
}
