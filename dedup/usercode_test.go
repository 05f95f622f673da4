package dedup_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"testing"
	"testing/synctest"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/memstore"
)

// brokenError is the kind of error whose nil pointer is returned by mistake.
type brokenError struct{ cause error }

func (e *brokenError) Error() string { return e.cause.Error() }
func (e *brokenError) Unwrap() error { return e.cause }

func TestTypedNilErrorIsAFailureThatNamesItself(t *testing.T) {
	var broken *brokenError
	for _, returned := range []error{broken, fmt.Errorf("charge: %w", broken), dedup.Permanent(broken)} {
		simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
			err := errOf(r.Middleware(func(*message.Message) ([]*message.Message, error) { return nil, returned })(newMessage("a")))
			require.NotPanics(t, func() { _, _ = err.Error(), errors.Is(err, errBoom) })
			require.ErrorContains(t, err, "nil")
			assert.Equal(t, dedup.Absent, r.state(t, "a"))
		})
	}
}

type panickingLog struct{ slog.Handler }

func (panickingLog) Handle(context.Context, slog.Record) error { panic("the log") }

// These are called from the Guard's own goroutines, where nothing else would recover.
func TestUsersPanicsDoNotEndTheProcess(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := &faulty{store: memstore.New(memstore.Config{})}
		guard, err := dedup.New(store, dedup.Config{
			Namespace: "n", Logger: slog.New(panickingLog{slog.Default().Handler()}),
			Observer: func(context.Context, dedup.Event) { panic("the observer") },
		})
		require.NoError(t, err)
		defer guard.Close()
		require.NoError(t, doErr(guard.Do(t.Context(), keyA, returning(""))))

		store.hook(func(dedup.Op) error { panic("the store") })
		require.ErrorIs(t, doErr(guard.Do(t.Context(), keyA, returning(""))), dedup.ErrUnavailable)
		store.hook(func(dedup.Op) error { return (*brokenError)(nil) })
		require.ErrorIs(t, doErr(guard.Do(t.Context(), keyA, returning(""))), dedup.ErrUnavailable)

		explosive := dedup.MiddlewareConfig{Key: func(*message.Message) (string, error) { return "", (*brokenError)(nil) }}
		assert.True(t, dedup.IsPermanent(errOf(guard.MiddlewareWith(explosive)(nil)(newMessage("a")))))
	})
}
