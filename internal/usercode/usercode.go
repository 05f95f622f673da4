// Package usercode calls code that users supply, on goroutines where a panic
// would end their process.
package usercode

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime/debug"
)

// Panic is a recovered panic.
type Panic struct {
	Text  string
	Stack string
}

func (p *Panic) Error() string { return "panic: " + p.Text }

// Call returns fn's error as [Error] does, or a [*Panic].
func Call(fn func() error) (err error) {
	defer func() {
		if value := recover(); value != nil {
			err = &Panic{Text: fmt.Sprint(value), Stack: string(debug.Stack())}
		}
	}()
	return Error(fn())
}

// Notify calls fn, whose failure must change nothing, and logs a panic in it.
func Notify(log *slog.Logger, name string, fn func()) {
	defer func() {
		if value := recover(); value != nil {
			log.Error("dedup: "+name+" panicked", "panic", fmt.Sprint(value), "stack", string(debug.Stack()))
		}
	}()
	fn()
}

// Error returns err if it can be printed and searched. Otherwise it returns an
// error that says why not. The usual cause is a nil pointer of an error type.
func Error(err error) (usable error) {
	if err == nil {
		return nil
	}
	defer func() {
		if recover() != nil {
			usable = fmt.Errorf("an error of type %T panics when it is read; it is probably a nil pointer, or wraps one", err)
		}
	}()
	_ = err.Error()
	// Searches that find nothing visit every error in the chain.
	_ = errors.Is(err, absentError{})
	_ = errors.As(err, new(absentError))
	return err
}

type absentError struct{}

func (absentError) Error() string { return "absent" }

// Logger returns log, or the default one for nil, with panics in its handler dropped.
func Logger(log *slog.Logger) *slog.Logger {
	return slog.New(safeHandler{cmp.Or(log, slog.Default()).Handler()})
}

type safeHandler struct{ slog.Handler }

func (h safeHandler) Enabled(ctx context.Context, level slog.Level) (enabled bool) {
	defer func() { _ = recover() }()
	return h.Handler.Enabled(ctx, level)
}

func (h safeHandler) Handle(ctx context.Context, record slog.Record) error {
	return Call(func() error { return h.Handler.Handle(ctx, record) })
}

func (h safeHandler) WithAttrs(attrs []slog.Attr) slog.Handler {
	return safeHandler{h.Handler.WithAttrs(attrs)}
}

func (h safeHandler) WithGroup(name string) slog.Handler {
	return safeHandler{h.Handler.WithGroup(name)}
}
