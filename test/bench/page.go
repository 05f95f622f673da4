package main

import (
	"fmt"
	"html"
	"math"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// The page has the first columns of the printed table.
const (
	pageHead    = "| Work | Compared with | Ours /s | Theirs /s | Ratio | Floor |\n|---|---|--:|--:|--:|--:|\n"
	pageColumns = 6
)

// page is performance.md. Its rows are chosen by hand, and only their figures are written.
type page struct {
	folder        string
	before, after string
	rows          [][]string
}

func readPage(folder string) *page {
	before, rest, _ := strings.Cut(string(must(os.ReadFile(filepath.Join(folder, "performance.md")))), pageHead)
	table, after, _ := strings.Cut(rest, "\n\n")
	p := &page{folder: folder, before: before, after: after}
	for line := range strings.Lines(table) {
		p.rows = append(p.rows, cells(line))
	}
	return p
}

func cells(line string) []string {
	all := strings.Split(line, "|")[1:]
	for i := range all {
		all[i] = strings.TrimSpace(all[i])
	}
	return all[:pageColumns]
}

// pattern matches the names of the page's rows.
func (p *page) pattern() string {
	var names []string
	for _, row := range p.rows {
		names = append(names, regexp.QuoteMeta(row[0]))
	}
	return "^(" + strings.Join(names, "|") + ")$"
}

// write puts in the figures that were measured, and draws the chart.
func (p *page) write(measured []row) {
	for _, r := range measured {
		figures := cells(r.String())
		if i := slices.IndexFunc(p.rows, func(row []string) bool { return slices.Equal(row[:2], figures[:2]) }); i >= 0 {
			p.rows[i] = figures
		}
	}
	var table strings.Builder
	for _, row := range p.rows {
		fmt.Fprintf(&table, "| %s |\n", strings.Join(row, " | "))
	}
	check(os.WriteFile(filepath.Join(p.folder, "performance.md"), []byte(p.before+pageHead+table.String()+"\n"+p.after), 0o644))
	check(os.WriteFile(filepath.Join(p.folder, "performance.svg"), []byte(chart(p.rows)), 0o644))
}

// chart draws each ratio as a bar from 1×, on a scale of doublings.
func chart(rows [][]string) string {
	const one, doubling, height, top = 720, 70, 16, 44
	var body strings.Builder
	y := top
	for _, cells := range rows {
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
	for power := -2; power <= 5; power++ {
		fmt.Fprintf(&svg, "<path d=\"M%d %dV%d\" stroke=\"#ddd\"/><text x=\"%[1]d\" y=\"%[4]d\" text-anchor=\"middle\">%g×</text>\n", one+power*doubling, top, y, top-6, math.Exp2(float64(power)))
	}
	return svg.String() + body.String() + "</svg>\n"
}
