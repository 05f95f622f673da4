// Command bench measures every interface beside its baseline, on private servers.
// docs/performance.md describes the method and holds the figures.
package main

import (
	"cmp"
	"flag"
	"fmt"
	"log"
	"log/slog"
	"os"
	"regexp"
	"runtime/pprof"
	"time"

	"github.com/redis/go-redis/v9/logging"

	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

func main() {
	only := flag.String("only", "", "measure only the rows whose names match this regexp")
	docs := flag.String("write", "", "measure the rows of performance.md in this folder, and write them and their chart")
	profile := flag.String("cpuprofile", "", "write a CPU profile of our side to this file")
	rounds := flag.Int("rounds", 3, "runs of each side, of which the median counts")
	length := flag.Duration("time", 700*time.Millisecond, "the length of a run")
	delayTo := flag.String("delay-to", "", "be a slow link to this address (used by the benchmark itself)")
	flag.Parse()
	if *delayTo != "" {
		slowLink(flag.Arg(0), *delayTo)
	}
	logging.Disable()
	slog.SetLogLoggerLevel(slog.LevelError)

	var written *page
	if *docs != "" {
		written = readPage(*docs)
		*only = cmp.Or(*only, written.pattern())
	}
	b := &bench{only: regexp.MustCompile(*only), rounds: *rounds, length: *length, oursOnly: *profile != ""}
	defer testenv.Package.Close()
	if *profile != "" {
		check(pprof.StartCPUProfile(must(os.Create(*profile))))
		defer pprof.StopCPUProfile()
	}
	fmt.Print(tableHead)
	for _, section := range []func(){b.middleware, b.do, b.http, b.tokens, b.lock, b.consumer, b.order, b.transports, b.publisher, b.inbox, b.outbox, b.redisScale, b.scale, b.memstore, b.memory} {
		section()
	}
	if written != nil {
		written.write(b.rows)
	}
}

func check(err error) {
	if err != nil {
		testenv.Package.Close()
		log.Panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}
