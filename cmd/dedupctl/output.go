package main

import (
	"encoding/json"
	"fmt"
	"os"
	"regexp"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
	"unicode/utf16"

	"github.com/schollz/progressbar/v3"
	"golang.org/x/term"
)

// print writes value as JSON if that was asked for, and otherwise rows as a table.
func (a *app) print(value any, rows ...[]string) error {
	if a.JSON {
		text, err := json.MarshalIndent(value, "", "  ")
		if err == nil {
			_, err = fmt.Fprintln(a.out, escapeJSON(string(text)))
		}
		return err
	}
	table := tabwriter.NewWriter(a.out, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		for i, cell := range row {
			row[i] = escape(cell)
		}
		fmt.Fprintln(table, strings.Join(row, "\t"))
	}
	return table.Flush()
}

// isTerminal reports whether one of the app's streams is a terminal.
func isTerminal(stream any) bool {
	file, ok := stream.(*os.File)
	return ok && term.IsTerminal(int(file.Fd()))
}

// progress returns a bar that shows only if it is wanted and a person is watching.
func (a *app) progress(wanted bool, total int) *progressbar.ProgressBar {
	if !wanted || a.JSON || !isTerminal(a.out) || !isTerminal(a.log) {
		return progressbar.DefaultSilent(int64(total))
	}
	return progressbar.NewOptions(total, progressbar.OptionSetWriter(a.log), progressbar.OptionShowCount(),
		progressbar.OptionThrottle(100*time.Millisecond), progressbar.OptionClearOnFinish())
}

// escape writes as Go escapes whatever a terminal would act on or hide.
func escape(text string) string {
	parts := strings.Split(text, `"`)
	for i, part := range parts {
		quoted := strconv.Quote(part)
		parts[i] = quoted[1 : len(quoted)-1]
	}
	return strings.Join(parts, `"`)
}

// escapeJSON does the same for JSON, whose encoder lets C1 controls and
// direction marks through.
func escapeJSON(text string) string {
	var out strings.Builder
	for _, r := range text {
		if r == '\n' || strconv.IsPrint(r) {
			out.WriteRune(r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			fmt.Fprintf(&out, `\u%04x`, unit)
		}
	}
	return out.String()
}

var credentials = regexp.MustCompile(`(?s)://[^:]*:.*@|password=[^&]+`)

// redact removes from text the credentials of any of urls, which a parser's
// error may quote.
func redact(text string, urls []string) string {
	for _, url := range urls {
		for _, secret := range credentials.FindAllString(url, -1) {
			quoted := strconv.Quote(secret)
			text = strings.NewReplacer(secret, "…", quoted[1:len(quoted)-1], "…").Replace(text)
		}
	}
	return text
}

// shorten cuts text to fit a table's cell.
func shorten(text string, most int) string {
	if runes := []rune(text); len(runes) > most {
		return string(runes[:most-1]) + "…"
	}
	return text
}
