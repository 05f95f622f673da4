// Command statsd feeds a Guard's outcomes to StatsD.
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"net"
	"net/url"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/memstore"
)

func main() {
	addr := flag.String("statsd", "localhost:8125", "StatsD's address")
	flag.Parse()
	if err := run(*addr); err != nil {
		log.Fatal(err)
	}
}

func run(addr string) error {
	statsd, err := net.Dial("udp", addr)
	if err != nil {
		return err
	}
	defer statsd.Close()

	observer := func(_ context.Context, e dedup.Event) {
		name := fmt.Sprintf("dedup.%s.%s", url.QueryEscape(e.Scope), e.Outcome)
		fmt.Fprintf(statsd, "%s:1|c\n%[1]s.time:%d|ms", name, e.Duration.Milliseconds())
	}
	guard, err := dedup.New(memstore.New(memstore.Config{}), dedup.Config{Namespace: "billing", Observer: observer})
	if err != nil {
		return err
	}
	defer guard.Close()

	for range 2 {
		if _, err := guard.Do(context.Background(), dedup.Call{Scope: "report", Key: "january"}, func(context.Context) ([]byte, error) { return nil, nil }); err != nil {
			return err
		}
	}
	return nil
}
