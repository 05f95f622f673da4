package dedup_test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/dedup"
)

func nacked(msg *message.Message) bool {
	select {
	case <-msg.Nacked():
		return true
	default:
		return false
	}
}

func errOf(_ []*message.Message, err error) error { return err }

func TestDuplicateIsAckedWithoutRunningUntilRetentionEnds(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		h := r.Middleware(r.effect)
		require.NoError(t, errOf(h(newMessage("a"))))
		assert.Equal(t, dedup.Done, r.state(t, "a"), "completion comes before the ack")
		time.Sleep(24*time.Hour - time.Second)
		require.NoError(t, errOf(h(message.NewMessage("a", []byte("a new timestamp")))))
		assert.Equal(t, 1, r.ledger.Count("a"))
		assert.Equal(t, 1, r.Events.Count(dedup.Duplicate))

		time.Sleep(time.Second)
		require.NoError(t, errOf(h(newMessage("a"))))
		assert.Equal(t, 2, r.ledger.Count("a"))
	})
}

func TestFailureReleasesTheKey(t *testing.T) {
	for name, handler := range map[string]message.HandlerFunc{
		"error":          func(*message.Message) ([]*message.Message, error) { return nil, errBoom },
		"nack":           func(msg *message.Message) ([]*message.Message, error) { msg.Nack(); return nil, nil },
		"ack then error": func(msg *message.Message) ([]*message.Message, error) { msg.Ack(); return nil, errBoom },
		"panic":          func(*message.Message) ([]*message.Message, error) { panic(errBoom) },
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
				if h := r.Middleware(handler); name == "panic" {
					assert.PanicsWithValue(t, errBoom, func() { _, _ = h(newMessage("a")) })
				} else {
					require.Error(t, errOf(h(newMessage("a"))))
				}
				assert.Equal(t, dedup.Absent, r.state(t, "a"))
				assert.Equal(t, 1, r.Events.Count(dedup.Failed))
			})
		})
	}
}

func TestDuplicateWaitsForTheOwner(t *testing.T) {
	for ownerErr, runs := range map[error]int{nil: 0, errBoom: 1} {
		simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
			finish, result := r.hold(t, "a"), make(chan error, 1)
			go func() { result <- errOf(r.Middleware(r.effect)(newMessage("a"))) }()
			time.Sleep(2 * time.Minute)
			require.Empty(t, result, "it must not be acked while the owner may still fail")
			finish(ownerErr)
			require.NoError(t, <-result)
			assert.Equal(t, runs, r.ledger.Count("a"))
		})
	}
}

func TestWaitIsBoundedAndNeverAcks(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		defer r.hold(t, "a")(nil)
		msg, start := newMessage("a"), time.Now()
		require.ErrorIs(t, errOf(r.Middleware(r.effect)(msg)), dedup.ErrBusy)
		assert.Equal(t, 5*time.Minute, time.Since(start))
		assert.True(t, nacked(msg), "an outer PoisonQueue must not be able to ack it")
		require.Error(t, errOf(r.Middleware(r.effect)(msg)), "an outer Retry must leave it to the redelivery")
		assert.Zero(t, r.ledger.Keys())
	})
}

func TestOutageHoldsTheMessageWithoutSpinning(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		r.store.fail()
		result := make(chan error, 1)
		go func() { result <- errOf(r.Middleware(r.effect)(newMessage("a"))) }()
		time.Sleep(time.Minute)
		assert.Empty(t, result)
		assert.Zero(t, r.ledger.Keys())
		assert.Less(t, r.store.calls.Load(), int64(300))
		r.store.heal()
		require.NoError(t, <-result)
		assert.Equal(t, 1, r.ledger.Count("a"))
		assert.Equal(t, 1, strings.Count(r.Log.String(), "store is failing"))
	})
}

func TestRefusalsDoNotRunThroughADeliveryLimit(t *testing.T) {
	for name, hasty := range map[string]func(*rig) message.HandlerFunc{
		"outer Timeout": func(r *rig) message.HandlerFunc {
			return middleware.Timeout(100 * time.Millisecond)(r.Middleware(r.effect))
		},
		"NoWait": func(r *rig) message.HandlerFunc {
			return r.MiddlewareWith(dedup.MiddlewareConfig{Wait: dedup.NoWait})(r.effect)
		},
	} {
		for obstacle, atLeast := range map[error]time.Duration{dedup.ErrBusy: time.Minute, dedup.ErrUnavailable: 5 * time.Minute, dedup.ErrClosed: 5 * time.Minute} {
			simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
				switch {
				case errors.Is(obstacle, dedup.ErrBusy):
					defer r.hold(t, "a")(nil)
				case errors.Is(obstacle, dedup.ErrUnavailable):
					r.store.fail()
				default:
					require.NoError(t, r.Close())
				}
				start := time.Now()
				for range 20 {
					require.ErrorIs(t, errOf(hasty(r)(newMessage("a"))), obstacle)
				}
				assert.Greater(t, time.Since(start), atLeast, "%s: %v", name, obstacle)
			})
		}
	}
}

func TestOuterPoisonQueueCannotAckWhatAnOutageStopped(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		msg := newMessage("a")
		err := errOf(r.Middleware(func(msg *message.Message) ([]*message.Message, error) {
			r.store.fail()
			<-msg.Context().Done()
			return nil, msg.Context().Err()
		})(msg))
		require.ErrorIs(t, err, dedup.ErrLeaseLost)
		require.NotErrorIs(t, err, dedup.ErrUnavailable, "which promises that nothing ran")
		assert.False(t, msg.Ack())
	})
}

func TestBadKeysArePermanentAndPaced(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		for id, want := range map[string]error{"": dedup.ErrNoKey, strings.Repeat("k", dedup.MaxKey+1): dedup.ErrTooLong} {
			msg, start := newMessage(id), time.Now()
			err := errOf(r.MiddlewareWith(dedup.MiddlewareConfig{Key: dedup.KeyFromID})(r.effect)(msg))
			require.ErrorIs(t, err, want)
			assert.True(t, dedup.IsPermanent(err))
			assert.Equal(t, time.Second, time.Since(start))
			assert.False(t, nacked(msg), "an outer PoisonQueue may take it")
		}
		assert.Zero(t, r.ledger.Keys())
		assert.Equal(t, 2, r.Events.Count(dedup.Rejected))

		lax := r.MiddlewareWith(dedup.MiddlewareConfig{AllowKeyless: true})(r.effect)
		require.NoError(t, errOf(lax(newMessage(""))))
		require.NoError(t, errOf(lax(newMessage(""))))
		assert.Equal(t, 2, r.ledger.Count(""))
		assert.Equal(t, 2, r.Events.Count(dedup.Unguarded))
	})
}

func TestComparePayload(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		h := r.MiddlewareWith(dedup.MiddlewareConfig{ComparePayload: true})(r.effect)
		require.NoError(t, errOf(h(newMessage("a"))))
		require.NoError(t, errOf(h(newMessage("a"))))
		require.ErrorIs(t, errOf(h(message.NewMessage("a", nil))), dedup.ErrConflict)

		require.NoError(t, errOf(r.Middleware(r.effect)(newMessage("older"))))
		require.NoError(t, errOf(h(message.NewMessage("older", nil))), "a record from before the option still counts")
		assert.Equal(t, map[string]int{"a": 1, "older": 1}, r.ledger.Counts())
	})
}

func TestMiddlewareOverrides(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		config := dedup.MiddlewareConfig{Scope: "s", Key: dedup.KeyFromPayload, Lease: time.Minute, Retention: time.Hour}
		var id dedup.ID
		require.NoError(t, errOf(r.MiddlewareWith(config)(func(msg *message.Message) ([]*message.Message, error) {
			id, _ = dedup.IDFromContext(msg.Context())
			status, err := r.Inspect(t.Context(), id.Scope, id.Key)
			assert.Equal(t, time.Minute, status.TTL)
			return nil, err
		})(newMessage(""))))
		status, err := r.Inspect(t.Context(), "s", id.Key)
		require.NoError(t, err)
		assert.Equal(t, dedup.Status{State: dedup.Done, TTL: time.Hour}, status)
	})
}

func TestGuardAddedTwiceDoesNotWaitOnItself(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		h := r.Middleware(r.Middleware(r.effect))
		require.NoError(t, errOf(h(newMessage("a"))))
		require.NoError(t, errOf(h(newMessage("a"))))
		assert.Equal(t, 1, r.ledger.Count("a"))
	})
}

type discard struct{ message.Publisher }

func (discard) Publish(string, ...*message.Message) error { return nil }

func TestPoisonedMessageCanBeReplayed(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		poison, err := middleware.PoisonQueue(discard{}, "poison")
		require.NoError(t, err)
		h := r.Middleware(poison(func(msg *message.Message) ([]*message.Message, error) {
			if r.ledger.Add(msg.UUID) < 3 {
				return nil, errBoom // the same words each time
			}
			assert.Equal(t, "boom", msg.Metadata.Get(middleware.ReasonForPoisonedKey))
			return nil, nil
		}))
		msg := newMessage("a")
		for _, want := range []dedup.State{dedup.Absent, dedup.Absent, dedup.Done, dedup.Done} {
			msg = msg.Copy()
			require.NoError(t, errOf(h(msg)))
			assert.Equal(t, want, r.state(t, "a"))
		}
		assert.Equal(t, 3, r.ledger.Count("a"))
	})
}

func (r *rig) emitting(payload []byte) message.HandlerFunc {
	return r.Middleware(func(msg *message.Message) ([]*message.Message, error) {
		r.ledger.Add(msg.UUID)
		first := message.NewMessageWithContext(msg.Context(), "", payload)
		first.Metadata.Set("kind", "paid")
		return []*message.Message{first, newMessage("second")}, nil
	})
}

func TestOutputsAreRepublishedUntilAnAck(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		h, first := r.emitting([]byte("receipt")), newMessage("a")
		want, err := h(first)
		require.NoError(t, err)
		require.NotEmpty(t, want[0].UUID)
		require.NoError(t, want[0].Context().Err(), "the router has yet to publish it")
		first.Nack()

		second := newMessage("a")
		got, err := h(second)
		require.NoError(t, err)
		require.Len(t, got, 2)
		assert.True(t, got[0].Equals(want[0]) && got[1].Equals(want[1]))

		twin := make(chan []*message.Message, 1)
		go func() {
			outputs, err := h(newMessage("a"))
			assert.NoError(t, err)
			twin <- outputs
		}()
		time.Sleep(10 * time.Second)
		require.Empty(t, twin, "a twin neither publishes nor acks while they are going out")
		second.Ack()
		assert.Empty(t, <-twin)
		assert.Equal(t, 1, r.ledger.Count("a"))
		assert.Equal(t, 1, r.Events.Count(dedup.Republished))
	})
}

func TestOutputsSurviveADeliveryThatIsNeverSettled(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		h, start := r.emitting(nil), time.Now()
		require.NoError(t, errOf(h(newMessage("a"))))
		outputs, err := h(newMessage("a"))
		require.NoError(t, err)
		assert.Len(t, outputs, 2)
		assert.InDelta(t, 30, time.Since(start).Seconds(), 1, "it waits for one lease")
		assert.Equal(t, 1, r.ledger.Count("a"))
	})
}

func TestOuterRetryGetsTheOutputsAgainAtOnce(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		h, msg, start := r.emitting(nil), newMessage("a"), time.Now()
		require.NoError(t, errOf(h(msg)))
		outputs, err := h(msg)
		require.NoError(t, err)
		assert.Len(t, outputs, 2)
		assert.Zero(t, time.Since(start))
	})
}

func TestOutputsTooLargeToStoreAreNotLost(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		h := r.emitting(make([]byte, dedup.MaxResult))
		for _, settle := range []func(*message.Message) bool{(*message.Message).Nack, (*message.Message).Ack} {
			msg := newMessage("a")
			outputs, err := h(msg)
			require.NoError(t, err)
			assert.Len(t, outputs, 2)
			time.Sleep(time.Minute)
			assert.Equal(t, dedup.Claimed, r.state(t, "a"))
			settle(msg)
			synctest.Wait()
		}
		assert.Equal(t, dedup.Done, r.state(t, "a"))
		assert.Equal(t, 2, r.Events.Count(dedup.Unrecorded))
	})
}

func TestOutputsTooLargeToStoreGetAMaxRunOfTheirOwn(t *testing.T) {
	simulate(t, dedup.Config{MaxRun: 10 * time.Minute}, func(t *testing.T, r *rig) {
		msg := newMessage("a")
		_, err := r.Middleware(func(*message.Message) ([]*message.Message, error) {
			time.Sleep(9 * time.Minute)
			return []*message.Message{message.NewMessage("b", make([]byte, dedup.MaxResult))}, nil
		})(msg)
		require.NoError(t, err)
		time.Sleep(9 * time.Minute)
		assert.Equal(t, dedup.Claimed, r.state(t, "a"))
		msg.Ack()
		synctest.Wait()
		assert.Equal(t, dedup.Done, r.state(t, "a"))
	})
}

func TestCompletionOutlivesTheMessagesContext(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		ctx, cancel := context.WithCancel(t.Context())
		require.NoError(t, errOf(r.Middleware(func(*message.Message) ([]*message.Message, error) {
			cancel()
			time.Sleep(2 * time.Minute)
			assert.Equal(t, dedup.Claimed, r.state(t, "a"))
			return nil, nil
		})(message.NewMessageWithContext(ctx, "a", nil))))
		assert.Equal(t, dedup.Done, r.state(t, "a"))
	})
}
