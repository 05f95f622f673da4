package testenv

import (
	"fmt"
	"maps"
	"sync"
	"time"
)

// Ledger counts effects, outside the store under test.
type Ledger struct {
	mu     sync.Mutex
	counts map[string]int
}

// Add records one effect for key, and returns how many it now has.
func (l *Ledger) Add(key string) int {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.counts == nil {
		l.counts = map[string]int{}
	}
	l.counts[key]++
	return l.counts[key]
}

// Count returns the effects of key.
func (l *Ledger) Count(key string) int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.counts[key]
}

// Keys returns how many keys have had an effect.
func (l *Ledger) Keys() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.counts)
}

// Counts returns a copy of the ledger.
func (l *Ledger) Counts() map[string]int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return maps.Clone(l.counts)
}

// Doubled returns the keys with more than one effect.
func (l *Ledger) Doubled() map[string]int {
	doubled := l.Counts()
	maps.DeleteFunc(doubled, func(_ string, n int) bool { return n == 1 })
	return doubled
}

// AwaitKeys waits until n keys have had an effect.
func (l *Ledger) AwaitKeys(t TB, n int) {
	t.Helper()
	AwaitCount(t, "keys in the ledger", n, l.Keys)
}

// AwaitCount waits until count returns at least n.
func AwaitCount(t TB, what string, n int, count func() int) {
	t.Helper()
	Await(t, 2*time.Minute, what, func() error {
		if got := count(); got < n {
			return fmt.Errorf("there are %d, not %d", got, n)
		}
		return nil
	})
}
