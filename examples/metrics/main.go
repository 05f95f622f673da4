// Command metrics runs one job twice, and serves the outcomes to Prometheus.
package main

import (
	"context"
	"flag"
	"log"
	"net/http"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/dedupprom"
	"github.com/watermilldedup/watermill-dedup/dedup/memstore"
)

func main() {
	addr := flag.String("addr", "localhost:2112", "the address to listen on")
	flag.Parse()
	observer, err := dedupprom.New(prometheus.DefaultRegisterer)
	if err != nil {
		log.Fatal(err)
	}
	guard, err := dedup.New(memstore.New(memstore.Config{}), dedup.Config{Namespace: "billing", Observer: observer})
	if err != nil {
		log.Fatal(err)
	}

	report := func(context.Context) ([]byte, error) { return nil, nil }
	for range 2 {
		if _, err := guard.Do(context.Background(), dedup.Call{Scope: "report", Key: "january"}, report); err != nil {
			log.Fatal(err)
		}
	}
	http.Handle("GET /metrics", promhttp.Handler())
	log.Fatal(http.ListenAndServe(*addr, nil))
}
