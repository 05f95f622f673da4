package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"text/tabwriter"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/schollz/progressbar/v3"
)

// patience is how long the ledger may stay silent.
const patience = 2 * time.Minute

// line is a line of the ledger.
type line struct{ Queue, Order, What string }

// tally is what one way did.
type tally struct {
	lines   map[string]int // by what
	charges map[string]int // by order
}

// run sends each order twice to every way, reads the ledger until all have been
// acked, and prints the result.
func run(ctx context.Context, orders int, name string, to message.Publisher, ledger <-chan line) error {
	fmt.Printf("Sending %d orders, each twice. Every tenth fails the first time.\n", orders)
	tallies := map[string]tally{}
	for _, way := range ways {
		tallies[way.queue] = tally{map[string]int{}, map[string]int{}}
		var batch []*message.Message
		for i := range 2 * orders {
			order := message.NewMessage(fmt.Sprint(name, "-", 1+i/2), []byte(`{"total": 100}`))
			order.Metadata.Set("ledger", name)
			batch = append(batch, order)
		}
		if err := to.Publish(way.queue, batch...); err != nil {
			return err
		}
	}

	left := 2 * orders * len(ways)
	bar := progressbar.NewOptions(left, progressbar.OptionSetWriter(os.Stderr), progressbar.OptionShowCount(),
		progressbar.OptionThrottle(200*time.Millisecond), progressbar.OptionSetDescription("acked"), progressbar.OptionSetWidth(30))
	for left > 0 {
		select {
		case l := <-ledger:
			t := tallies[l.Queue]
			t.lines[l.What]++
			switch l.What {
			case charged:
				t.charges[l.Order]++
			case acked:
				left--
				_ = bar.Add(1)
			}
		case <-time.After(patience):
			return fmt.Errorf("%d messages were never acked; are the consumers running?", left)
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	fmt.Fprintln(os.Stderr)
	return show(orders, tallies)
}

func show(orders int, tallies map[string]tally) (verdict error) {
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', tabwriter.AlignRight)
	fmt.Fprintln(table, "\n\thandled\tskipped\tretried\tlost\tdoubled\t")
	for _, way := range ways {
		t := tallies[way.queue]
		lost, doubled := orders-len(t.charges), t.lines[charged]-len(t.charges)
		fmt.Fprintf(table, "%s\t%d\t%d\t%d\t%d\t%d\t\n", way.title, t.lines[charged], t.lines[acked]-t.lines[charged], t.lines[failed], lost, doubled)
		if way.queue == ours && lost+doubled > 0 {
			verdict = fmt.Errorf("%s lost %d orders and doubled %d", way.title, lost, doubled)
		}
	}
	return errors.Join(table.Flush(), verdict)
}
