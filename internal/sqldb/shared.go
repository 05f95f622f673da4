package sqldb

import "sync"

// Shared gives everybody in the process who names the same key the same value,
// for as long as one of them uses it. Its zero value is ready for use.
type Shared[K comparable, V any] struct {
	mu      sync.Mutex
	entries map[K]*sharedEntry[V]
}

type sharedEntry[V any] struct {
	value V
	users int
}

// Join returns the value for key, which is fresh unless somebody is using one.
func (s *Shared[K, V]) Join(key K, fresh V) V {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.entries == nil {
		s.entries = map[K]*sharedEntry[V]{}
	}
	if s.entries[key] == nil {
		s.entries[key] = &sharedEntry[V]{value: fresh}
	}
	entry := s.entries[key]
	entry.users++
	return entry.value
}

// Leave undoes one Join, and reports whether the caller was the last user.
func (s *Shared[K, V]) Leave(key K) (last bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	entry := s.entries[key]
	entry.users--
	if entry.users > 0 {
		return false
	}
	delete(s.entries, key)
	return true
}
