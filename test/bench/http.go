package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"net/url"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/deduphttp"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

// stored is the usual recipe's record, and the writer that fills it.
type stored struct {
	Status  int
	Headers http.Header
	Body    []byte
}

func (s *stored) Header() http.Header    { return s.Headers }
func (s *stored) WriteHeader(status int) { s.Status = status }

func (s *stored) Write(p []byte) (int, error) {
	s.Body = append(s.Body, p...)
	return len(p), nil
}

func httpRecipe(store recipe, next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		key, response := r.Header.Get("User")+":"+r.Header.Get("Idempotency-Key"), &stored{Headers: http.Header{}}
		if store.claim(key, "1") {
			next.ServeHTTP(response, r)
			if _, isSQL := store.(sqlRecipe); isSQL {
				store.complete(key, "1", must(json.Marshal(response)))
			} else {
				store.put(key, must(json.Marshal(response)))
			}
		} else {
			check(json.Unmarshal(store.get(key), response))
		}
		maps.Copy(w.Header(), response.Headers)
		w.WriteHeader(response.Status)
		_, _ = w.Write(response.Body)
	})
}

// sink is a ResponseWriter that keeps only the status.
type sink struct{ stored }

func (*sink) Write(p []byte) (int, error) { return len(p), nil }

// requester returns a function that posts an order to h.
func requester(scope *testenv.Scope, h http.Handler, loopback bool) func(key string) {
	target, order := &url.URL{Path: "/orders"}, document(100)
	send := func(r *http.Request) int {
		w := &sink{stored{Headers: http.Header{}}}
		h.ServeHTTP(w, r)
		return w.Status
	}
	if loopback {
		server, transport := httptest.NewServer(h), &http.Transport{MaxIdleConnsPerHost: 256, DisableCompression: true}
		scope.Cleanup(server.Close)
		target = must(url.Parse(server.URL + "/orders"))
		send = func(r *http.Request) int {
			response := must(transport.RoundTrip(r)) //nolint:bodyclose // on the next line
			defer response.Body.Close()
			must(io.Copy(io.Discard, response.Body))
			return response.StatusCode
		}
	}
	return func(key string) {
		if status := send(&http.Request{
			Method: http.MethodPost, URL: target, Header: http.Header{"User": {"ann"}, "Idempotency-Key": {key}},
			Body: io.NopCloser(bytes.NewReader(order)), ContentLength: int64(len(order)),
		}); status != http.StatusCreated {
			check(fmt.Errorf("status %d", status))
		}
	}
}

func (b *bench) http() {
	measure := func(k kind, replays, loopback bool, size int, floor float64) {
		name := fmt.Sprintf("HTTP %s, %s, 256 callers, %s, %s", map[bool]string{false: "fresh", true: "replay"}[replays], k.name,
			map[bool]string{false: "at the handler", true: "over loopback"}[loopback], bytesName(size))
		b.compare(name, func(scope *testenv.Scope) (func() result, []side) {
			store, body := k.open(scope), document(size)
			handler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				_, _ = io.Copy(io.Discard, r.Body)
				w.Header().Set("Content-Type", "application/json")
				w.WriteHeader(http.StatusCreated)
				_, _ = w.Write(body)
			})
			run := func(h http.Handler) func() result {
				const known = 500
				post, ids := requester(scope, h, loopback), newKeys(0)
				if !replays {
					return b.load(256, 1, func() { post(ids.next()) })
				}
				for n := range uint64(known) {
					post(ids.at(n))
				}
				return b.load(256, 1, func() { post(ids.at(rand.Uint64N(known))) })
			}
			middleware := must(deduphttp.New(store.guard(scope, dedup.Config{}), deduphttp.Config{Caller: func(r *http.Request) string { return r.Header.Get("User") }}))
			return run(middleware(handler)), []side{baseline("claim, then set or get JSON", floor, store.tuned(func(r recipe) func() result { return run(httpRecipe(r, handler)) })...)}
		})
	}
	for _, replays := range []bool{false, true} {
		measure(single, replays, false, 200, 2)
		measure(single, replays, true, 200, 0)
		measure(single, replays, true, 200_000, 0)
	}
	for _, store := range others {
		measure(store, false, false, 200, 0)
	}
}
