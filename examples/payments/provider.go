package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"sync"
	"time"
)

var providerClient = &http.Client{Timeout: 20 * time.Second}

// post makes a call between the shop and the provider. Any status but 200 is
// also an error.
func post(ctx context.Context, url, secret, key string, body []byte) (int, error) {
	r, err := http.NewRequestWithContext(ctx, http.MethodPost, url, bytes.NewReader(body))
	if err != nil {
		return 0, err
	}
	r.Header.Set("Authorization", "Bearer "+secret)
	if key != "" {
		r.Header.Set("Idempotency-Key", key)
	}
	response, err := providerClient.Do(r)
	if err != nil {
		return 0, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		err = fmt.Errorf("%s answered %s", r.URL.Path, response.Status)
	}
	return response.StatusCode, err
}

// maxProviderKeys bounds the stand-in's memory.
const maxProviderKeys = 1_000_000

// newProvider stands in for a payment provider. Like a real one it honours
// idempotency keys, refuses some charges (any yacht), and repeats its callbacks.
// GET /books counts the calls that it has had and the money that it has moved.
func newProvider(c config) *http.ServeMux {
	var mu sync.Mutex
	keys, books := map[string]bool{}, map[string]int{}

	mux := http.NewServeMux()
	mux.HandleFunc("GET /books", func(w http.ResponseWriter, _ *http.Request) {
		mu.Lock()
		defer mu.Unlock()
		_ = writeJSON(w, http.StatusOK, books)
	})
	for _, kind := range []string{"charges", "refunds"} {
		mux.HandleFunc("POST /"+kind, func(w http.ResponseWriter, r *http.Request) {
			o, err := readJSON[order](w, r)
			key := r.Header.Get("Idempotency-Key")
			switch {
			case err != nil || key == "" || !knows(r, c.secret):
				http.Error(w, "bad request", http.StatusBadRequest)
				return
			case o.Item == "yacht":
				http.Error(w, "over the card's limit", http.StatusPaymentRequired)
				return
			}

			mu.Lock()
			books["calls"]++
			if len(keys) >= maxProviderKeys {
				err = refusal{http.StatusInsufficientStorage, "the stand-in is full"}
			} else if !keys[key] {
				keys[key] = true
				books[kind]++
			}
			mu.Unlock()

			report, _ := json.Marshal(payment{ID: "pay-" + key, OrderID: o.ID})
			for i := 0; i < 2 && err == nil && kind == "charges"; i++ {
				_, err = post(r.Context(), c.callback, c.secret, "", report)
			}
			respond(w, err)
		})
	}
	return mux
}
