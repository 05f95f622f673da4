package testenv

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
)

// Scope owns servers outside any one test.
type Scope struct {
	mu       sync.Mutex
	cleanups []func()
}

// Helper implements [TB].
func (*Scope) Helper() {}

// Cleanup adds fn to what Close runs.
func (s *Scope) Cleanup(fn func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.cleanups = append(s.cleanups, fn)
}

// Fatalf closes the scope and ends the program.
func (s *Scope) Fatalf(format string, args ...any) {
	fmt.Fprintf(os.Stderr, format+"\n", args...)
	s.Close()
	os.Exit(1)
}

// Close stops everything that was started in the scope.
func (s *Scope) Close() {
	s.mu.Lock()
	cleanups := s.cleanups
	s.cleanups = nil
	s.mu.Unlock()
	for _, fn := range slices.Backward(cleanups) {
		fn()
	}
}

// Package owns what the tests of one package share. Its TestMain calls [Main].
var Package = &Scope{}

// Shared returns a function that starts a server on its first call.
func Shared[S any](start func(TB) S) func() S {
	return sync.OnceValue(func() S { return start(Package) })
}

// Main runs a package's tests and then stops its shared servers.
func Main(m *testing.M) {
	code := m.Run()
	Package.Close()
	os.Exit(code)
}

var names atomic.Int64

// Name returns a name, for a queue or a namespace, that no other test has.
func Name(t interface{ Name() string }) string {
	name := strings.Map(func(r rune) rune {
		if r >= 'a' && r <= 'z' || r >= '0' && r <= '9' {
			return r
		}
		return -1
	}, strings.ToLower(t.Name()))
	return fmt.Sprintf("%.40s_%d", name, names.Add(1))
}
