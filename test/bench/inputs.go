package main

import (
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"sync/atomic"

	"github.com/google/uuid"
)

// keys is a stream of random UUIDs, of which some repeat earlier ones.
type keys struct {
	seed       uint64
	duplicates int // percent; 100 is one hot key
	fresh      atomic.Uint64
}

func newKeys(duplicates int) *keys { return &keys{seed: rand.Uint64(), duplicates: duplicates} }

func (k *keys) next() string {
	var n uint64
	switch {
	case k.duplicates == 100:
	case rand.IntN(100) < k.duplicates:
		n = rand.Uint64N(1 + k.fresh.Load())
	default:
		n = k.fresh.Add(1)
	}
	return k.at(n)
}

func (k *keys) at(n uint64) string {
	var id uuid.UUID
	var source rand.PCG
	source.Seed(k.seed, n)
	binary.BigEndian.PutUint64(id[:8], source.Uint64())
	binary.BigEndian.PutUint64(id[8:], source.Uint64())
	return id.String()
}

// document returns JSON-like text, which compresses about as real responses do.
func document(size int) []byte {
	var text []byte
	for ids := newKeys(0); len(text) < size; {
		text = fmt.Appendf(text, `{"id":%q,"state":"paid","total":%d,"currency":"EUR"},`, ids.next(), rand.IntN(100_000))
	}
	return text[:size]
}

func bytesName(size int) string {
	switch {
	case size >= 1e6:
		return fmt.Sprint(size/1e6, " MB")
	case size >= 1e3:
		return fmt.Sprint(size/1e3, " KB")
	}
	return fmt.Sprint(size, " B")
}

func callersName(n int) string {
	if n == 1 {
		return "1 caller"
	}
	return fmt.Sprint(n, " callers")
}
