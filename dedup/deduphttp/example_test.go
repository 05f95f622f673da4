package deduphttp_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/deduphttp"
	"github.com/watermilldedup/watermill-dedup/dedup/memstore"
)

func Example() {
	guard, _ := dedup.New(memstore.New(memstore.Config{}), dedup.Config{Namespace: "shop"})
	defer guard.Close()
	mux, orders := http.NewServeMux(), 0
	createOrder := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		orders++
		fmt.Fprint(w, "order ", orders)
	})
	userOf := func(*http.Request) string { return "ann" } // from your authentication

	idempotent, err := deduphttp.New(guard, deduphttp.Config{Caller: userOf})
	if err != nil {
		panic(err)
	}
	mux.Handle("POST /orders", idempotent(createOrder))

	for range 2 {
		w, r := httptest.NewRecorder(), httptest.NewRequest(http.MethodPost, "/orders", nil)
		r.Header.Set("Idempotency-Key", "8e03978e")
		mux.ServeHTTP(w, r)
		fmt.Println(w.Body, w.Header()["Idempotent-Replayed"])
	}
	// Output:
	// order 1 []
	// order 1 [true]
}
