package dedup_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/dedup"
)

func TestVerdictOf(t *testing.T) {
	deferred := func(d time.Duration) dedup.Verdict { return dedup.Verdict{Kind: dedup.VerdictDefer, Delay: d} }
	refusal := dedup.Verdict{Kind: dedup.VerdictDefer, Delay: time.Second, Refusal: true}
	for _, test := range []struct {
		err  error
		want dedup.Verdict
	}{
		{nil, dedup.Verdict{Kind: dedup.VerdictDone}},
		{errors.Join(dedup.Defer(nil, 1), dedup.RetryAfter(nil, 1), dedup.Permanent(nil)), dedup.Verdict{Kind: dedup.VerdictDone}},
		{errBoom, dedup.Verdict{Kind: dedup.VerdictRetry}},
		{dedup.ErrRanTooLong, dedup.Verdict{Kind: dedup.VerdictRetry}},
		{fmt.Errorf("charge: %w", dedup.RetryAfter(errBoom, time.Hour)), dedup.Verdict{Kind: dedup.VerdictRetryAfter, Delay: time.Hour}},
		{errors.Join(errBoom, dedup.Defer(errBoom, time.Hour)), deferred(time.Hour)},
		{dedup.Defer(errBoom, -1), deferred(0)},
		{dedup.Defer(dedup.Permanent(errBoom), time.Minute), deferred(time.Minute)},
		{dedup.Permanent(dedup.Defer(errBoom, time.Minute)), dedup.Verdict{Kind: dedup.VerdictPermanent}},
		{dedup.ErrBusy, refusal},
		{dedup.ErrUnavailable, refusal},
		{dedup.ErrLeaseLost, refusal},
		{dedup.ErrClosed, refusal},
	} {
		assert.Equal(t, test.want, dedup.VerdictOf(test.err), "%v", test.err)
		assert.Equal(t, test.want.Kind == dedup.VerdictPermanent, dedup.IsPermanent(test.err), "%v", test.err)
	}
	require.ErrorIs(t, dedup.Defer(dedup.RetryAfter(errBoom, 1), 1), errBoom)
}

func failingWith(err error) message.HandlerFunc {
	return func(*message.Message) ([]*message.Message, error) { return nil, err }
}

func TestAnotherSubscribersMessageIsHeldWithItsKeyReleased(t *testing.T) {
	for _, test := range []struct {
		err    error
		held   time.Duration
		nacked bool
	}{
		{errBoom, 0, false},
		{dedup.RetryAfter(errBoom, 90*time.Second), 90 * time.Second, false},
		{dedup.Defer(errBoom, 200*time.Millisecond), 200 * time.Millisecond, true},
		{dedup.Defer(dedup.ErrBusy, time.Minute), time.Minute, true},
		{dedup.Defer(errBoom, 30*24*time.Hour), dedup.MaxHold, true},
		{dedup.Permanent(errBoom), time.Second, false},
	} {
		simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
			msg, start := newMessage("a"), time.Now()
			defer time.AfterFunc(time.Millisecond, func() { assert.Equal(t, dedup.Absent, r.state(t, "a")) }).Stop()
			require.ErrorIs(t, errOf(r.Middleware(r.Middleware(failingWith(test.err)))(msg)), test.err)
			assert.Equal(t, test.held, time.Since(start))
			assert.Equal(t, test.nacked, nacked(msg))
		})
	}
}

func TestOuterTimeoutBoundsAHold(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		start := time.Now()
		require.Error(t, errOf(middleware.Timeout(5*time.Second)(r.Middleware(failingWith(dedup.Defer(errBoom, time.Hour))))(newMessage("a"))))
		assert.Equal(t, 25*time.Second, time.Since(start))
	})
}

func TestInnerRefusalCannotBeSwallowed(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		defer r.hold(t, "order")(nil)
		inner := r.MiddlewareWith(dedup.MiddlewareConfig{Wait: dedup.NoWait, Key: func(*message.Message) (string, error) { return "order", nil }})(r.effect)
		msg := newMessage("a")
		require.ErrorIs(t, errOf(r.Middleware(func(msg *message.Message) ([]*message.Message, error) {
			_, _ = inner(msg)
			return nil, nil
		})(msg)), dedup.ErrBusy)
		assert.True(t, nacked(msg))
		assert.Equal(t, dedup.Absent, r.state(t, "a"))
	})
}

func TestHookServesACopyThatMiddlewarePassesOn(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		msg, hook := hooked("a", dedup.Terms{})
		require.Error(t, errOf(r.Middleware(failingWith(dedup.Permanent(errBoom)))(msg.CopyWithContext())))
		assert.Contains(t, hook.all(), "left boom false")
	})
}

func TestShutdownEndsAHold(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(3*time.Second, cancel)
		start := time.Now()
		require.Error(t, errOf(r.Middleware(failingWith(dedup.Defer(errBoom, time.Hour)))(message.NewMessageWithContext(ctx, "a", nil))))
		assert.Equal(t, 3*time.Second, time.Since(start))
	})
}

// recordingHook lists what it is told.
type recordingHook struct {
	terms dedup.Terms
	told  chan string
}

func hooked(id string, terms dedup.Terms) (*message.Message, *recordingHook) {
	msg, hook := newMessage(id), &recordingHook{terms, make(chan string, 100)}
	dedup.SetHook(msg, hook)
	return msg, hook
}

func (h *recordingHook) Entered(pass *dedup.Pass) dedup.Terms {
	h.told <- fmt.Sprint("entered ", pass.Call.Retention)
	return h.terms
}
func (h *recordingHook) StoreFailed(error)            { h.told <- "store failed" }
func (h *recordingHook) Overran(err error)            { h.told <- fmt.Sprint("overran ", dedup.IsPermanent(err)) }
func (h *recordingHook) Left(err error, skipped bool) { h.told <- fmt.Sprint("left ", err, skipped) }

func (h *recordingHook) all() (told []string) {
	for len(h.told) > 0 {
		told = append(told, <-h.told)
	}
	return told
}

func TestHookIsToldInPlaceOfAHold(t *testing.T) {
	simulate(t, dedup.Config{Retention: time.Hour}, func(t *testing.T, r *rig) {
		start := time.Now()
		msg, hook := hooked("a", dedup.Terms{})
		require.Error(t, errOf(r.Middleware(func(msg *message.Message) ([]*message.Message, error) {
			require.NoError(t, errOf(r.Middleware(r.effect)(message.NewMessageWithContext(msg.Context(), "an output", nil))))
			return nil, dedup.Defer(errBoom, time.Hour)
		})(msg)))
		assert.Equal(t, []string{"entered 1h0m0s", "left boom false"}, hook.all())

		r.store.fail()
		msg, hook = hooked("a", dedup.Terms{})
		require.ErrorIs(t, errOf(r.Middleware(r.effect)(msg)), dedup.ErrUnavailable)
		assert.Contains(t, hook.all(), "store failed")
		assert.Zero(t, time.Since(start))
	})
}

func TestEarlyMessageOnlyLooksAtItsKey(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		h := r.Middleware(r.effect)
		msg, _ := hooked("a", dedup.Terms{Early: true})
		require.NoError(t, errOf(h(msg)))
		assert.True(t, nacked(msg))
		assert.Zero(t, r.ledger.Keys())

		require.NoError(t, errOf(h(newMessage("a"))))
		msg, hook := hooked("a", dedup.Terms{Early: true})
		require.NoError(t, errOf(h(msg)))
		assert.False(t, nacked(msg))
		assert.Contains(t, hook.all(), "left <nil> true")
	})
}

func TestHookHearsOfAHandlerThatDoesNotReturn(t *testing.T) {
	for _, outage := range []bool{false, true} {
		simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
			msg, hook := hooked("a", dedup.Terms{})
			require.NoError(t, errOf(r.Middleware(func(*message.Message) ([]*message.Message, error) {
				if outage { // The lease is lost, and renewal ends, long before MaxRun.
					r.store.fail()
				}
				time.Sleep(15*time.Minute + 9*time.Second)
				r.store.heal()
				assert.Len(t, hook.all(), 1)
				time.Sleep(2 * time.Second)
				assert.Equal(t, []string{"overran true"}, hook.all())
				time.Sleep(time.Hour)
				return nil, nil
			})(msg)))
			assert.Equal(t, dedup.Done, r.state(t, "a"), "a late success is recorded")
		})
	}
}

func TestCheckFindsAStoreThatTakesNoClaims(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		require.NoError(t, r.Check(t.Context()))
		r.store.fail(dedup.Claim)
		require.ErrorIs(t, r.Check(t.Context()), dedup.ErrUnavailable)
	})
}
