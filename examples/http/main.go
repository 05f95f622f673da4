// Command http serves an endpoint that takes an Idempotency-Key.
package main

import (
	"flag"
	"fmt"
	"log"
	"net/http"
	"sync/atomic"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/deduphttp"
	"github.com/watermilldedup/watermill-dedup/dedup/memstore"
)

func main() {
	addr := flag.String("addr", "localhost:8080", "the address to listen on")
	flag.Parse()
	guard, err := dedup.New(memstore.New(memstore.Config{}), dedup.Config{Namespace: "shop"})
	if err != nil {
		log.Fatal(err)
	}
	userOf := func(*http.Request) string { return "ann" } // Ask your authentication here.
	idempotent, err := deduphttp.New(guard, deduphttp.Config{Caller: userOf})
	if err != nil {
		log.Fatal(err)
	}

	var orders atomic.Int64
	createOrder := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprintln(w, "order", orders.Add(1))
	})
	mux := http.NewServeMux()
	mux.Handle("POST /orders", idempotent(createOrder))
	log.Fatal(http.ListenAndServe(*addr, mux))
}
