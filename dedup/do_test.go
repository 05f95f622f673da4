package dedup_test

import (
	"bytes"
	"context"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/memstore"
)

var keyA = dedup.Call{Key: "a"}

func doErr(_ dedup.Result, err error) error { return err }

func TestDoStoresAndReplaysItsResult(t *testing.T) {
	for _, cacheSize := range []int{0, 10} {
		simulate(t, dedup.Config{CacheSize: cacheSize}, func(t *testing.T, r *rig) {
			call := dedup.Call{Key: "a", Fingerprint: []byte("x")}
			for _, replayed := range []bool{false, true, true} {
				result, err := r.Do(t.Context(), call, returning("first"))
				require.NoError(t, err)
				assert.Equal(t, dedup.Result{Data: []byte("first"), Replayed: replayed}, result)
				clear(result.Data) // the caller's copy
			}
			call.Fingerprint = []byte("y")
			require.ErrorIs(t, doErr(r.Do(t.Context(), call, returning("second"))), dedup.ErrConflict)
		})
	}
}

func TestDoRefusesAtOnce(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		start, never := time.Now(), func(context.Context) ([]byte, error) { panic("it ran") }
		finish := r.hold(t, "a")
		require.ErrorIs(t, doErr(r.Do(t.Context(), dedup.Call{Key: "a", Wait: dedup.NoWait}, never)), dedup.ErrBusy)
		finish(nil)
		require.ErrorIs(t, doErr(r.Do(t.Context(), dedup.Call{}, never)), dedup.ErrNoKey)
		require.ErrorIs(t, doErr(r.Do(t.Context(), dedup.Call{Key: "b", Scope: strings.Repeat("s", 256)}, never)), dedup.ErrTooLong)
		require.ErrorContains(t, doErr(r.Do(t.Context(), dedup.Call{Key: "b", Lease: -1}, never)), "Lease is -1ns")
		ended, cancel := context.WithCancel(t.Context())
		cancel()
		require.ErrorIs(t, doErr(r.Do(ended, dedup.Call{Key: "b"}, never)), context.Canceled)
		r.store.fail()
		require.ErrorIs(t, doErr(r.Do(t.Context(), dedup.Call{Key: "b"}, never)), dedup.ErrUnavailable)
		require.NoError(t, r.Close())
		require.ErrorIs(t, doErr(r.Do(t.Context(), dedup.Call{Key: "b"}, never)), dedup.ErrClosed)
		assert.Zero(t, time.Since(start))
	})
}

func TestLargeResults(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		large := strings.Repeat("x", dedup.MaxResult)
		require.NoError(t, doErr(r.Do(t.Context(), keyA, returning(large))))
		status, err := r.Inspect(t.Context(), "", "a")
		require.NoError(t, err)
		assert.Less(t, status.Size, dedup.MaxResult/100, "it is compressed")
		assert.True(t, bytes.Equal(status.Result, []byte(large)))

		result, err := r.Do(t.Context(), dedup.Call{Key: "b"}, returning(large+"x"))
		require.NoError(t, err)
		assert.Len(t, result.Data, dedup.MaxResult+1)
		require.ErrorIs(t, doErr(r.Do(t.Context(), dedup.Call{Key: "b"}, returning("again"))), dedup.ErrResultTooLarge)
	})
}

func TestStableKeyIsPinned(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		assert.Empty(t, dedup.StableKey(t.Context()))
		result, err := r.Do(t.Context(), dedup.Call{Scope: "charge", Key: "order-1"}, func(ctx context.Context) ([]byte, error) {
			return []byte(dedup.StableKey(ctx)), nil
		})
		require.NoError(t, err)
		assert.Equal(t, "a24222d2-62d8-8238-a648-fc1c8630d985", string(result.Data))
	})
}

// runUntilCancelled returns how long the work ran, and why it was cancelled.
func (r *rig) runUntilCancelled(t *testing.T, meanwhile func()) (ran time.Duration, err error) {
	_, err = r.Do(t.Context(), keyA, func(ctx context.Context) ([]byte, error) {
		start := time.Now()
		meanwhile()
		<-ctx.Done()
		ran = time.Since(start)
		return nil, ctx.Err()
	})
	return ran, err
}

func TestRenewalStopsAtMaxRun(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		ran, err := r.runUntilCancelled(t, func() {})
		require.ErrorIs(t, err, dedup.ErrRanTooLong)
		assert.Equal(t, 15*time.Minute, ran)
	})
}

func TestWorkIsCancelledBeforeItsLeaseEnds(t *testing.T) {
	for name, fault := range map[string]func(dedup.Op) error{
		"store fails": func(dedup.Op) error { return errBoom },
		"store hangs": func(dedup.Op) error { time.Sleep(time.Minute); return errBoom },
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
				ran, err := r.runUntilCancelled(t, func() { r.store.hook(fault) })
				require.ErrorIs(t, err, dedup.ErrLeaseLost)
				assert.Equal(t, 27*time.Second, ran)
				assert.Equal(t, 1, r.Events.Count(dedup.LeaseLost))
				time.Sleep(time.Minute)
			})
		})
	}
}

func TestRenewalRidesOutAShortOutage(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		require.NoError(t, doErr(r.Do(t.Context(), keyA, func(ctx context.Context) ([]byte, error) {
			r.store.fail()
			time.Sleep(20 * time.Second)
			r.store.heal()
			time.Sleep(time.Minute)
			return nil, ctx.Err()
		})))
	})
}

func TestStaleOwnerLeavesItsSuccessorAlone(t *testing.T) {
	for _, staleErr := range []error{nil, errBoom} {
		simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
			finishStale := r.hold(t, "a")
			_, err := r.Forget(t.Context(), "", "a", true)
			require.NoError(t, err)
			require.NoError(t, doErr(r.Do(t.Context(), keyA, func(ctx context.Context) ([]byte, error) {
				time.Sleep(time.Minute)
				finishStale(staleErr)
				assert.Equal(t, dedup.Claimed, r.state(t, "a"))
				return []byte("successor"), ctx.Err()
			})))
			result, _ := r.Do(t.Context(), keyA, returning("third"))
			assert.Equal(t, "successor", string(result.Data))
			assert.Equal(t, 1, r.Events.Count(dedup.LeaseLost))
		})
	}
}

func TestCompletionIsRetriedWhileTheLeaseLasts(t *testing.T) {
	for outage, want := range map[time.Duration]dedup.State{20 * time.Second: dedup.Done, time.Minute: dedup.Absent} {
		simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
			r.store.fail(dedup.Complete)
			defer time.AfterFunc(outage, r.store.heal).Stop()
			start := time.Now()
			require.NoError(t, errOf(r.Middleware(r.effect)(newMessage("a"))), "a nack would guarantee a second run")
			assert.InDelta(t, min(outage.Seconds(), 30), time.Since(start).Seconds(), 1)
			time.Sleep(time.Second)
			assert.Equal(t, want, r.state(t, "a"))
			assert.Equal(t, want == dedup.Absent, r.Events.Count(dedup.Unrecorded) == 1)
		})
	}
}

func TestCompletionAfterTheLeaseIsReported(t *testing.T) {
	simulate(t, dedup.Config{Lease: time.Second}, func(t *testing.T, r *rig) {
		require.NoError(t, doErr(r.Do(t.Context(), keyA, func(context.Context) ([]byte, error) {
			r.store.hook(func(dedup.Op) error { time.Sleep(2 * time.Second); return nil })
			return nil, nil
		})))
		assert.Equal(t, dedup.Done, r.state(t, "a"))
		assert.Equal(t, 1, r.Events.Count(dedup.LeaseLost))
	})
}

func TestEveryReplyMayBeLostOnce(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		var n atomic.Int64
		r.store.after.Store(new(func(dedup.Op) error {
			if n.Add(1)%2 == 1 {
				return errBoom
			}
			return nil
		}))
		start := time.Now()
		require.NoError(t, errOf(r.Middleware(r.effect)(newMessage("a"))))
		assert.Less(t, time.Since(start), time.Second, "a claim that finds its own token has won")
		assert.Equal(t, 1, r.ledger.Count("a"))
		assert.Zero(t, r.Events.Count(dedup.Unrecorded, dedup.LeaseLost))
	})
}

func TestAbandonedClaimIsWithdrawn(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		r.store.hook(func(dedup.Op) error { time.Sleep(time.Second); return nil })
		ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		start := time.Now()
		require.ErrorIs(t, doErr(r.Do(ctx, keyA, returning(""))), context.DeadlineExceeded)
		assert.Equal(t, time.Millisecond, time.Since(start))
		require.NoError(t, r.Close())
		assert.Equal(t, dedup.Absent, r.state(t, "a"))
	})
}

func TestClaimThatArrivesTooLateDoesNotRun(t *testing.T) {
	simulate(t, dedup.Config{Lease: time.Second}, func(t *testing.T, r *rig) {
		r.store.after.Store(new(func(dedup.Op) error { time.Sleep(2 * time.Second); return nil }))
		require.ErrorIs(t, doErr(r.Do(t.Context(), keyA, returning(""))), dedup.ErrUnavailable)
	})
}

func TestCallsAreGathered(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		r.store.after.Store(new(func(dedup.Op) error { time.Sleep(time.Microsecond); return nil }))
		var wg sync.WaitGroup
		for i := range 2000 {
			wg.Go(func() { assert.NoError(t, errOf(r.Middleware(r.effect)(newMessage(fmt.Sprint(i))))) })
		}
		wg.Wait()
		assert.Equal(t, 2000, r.ledger.Keys())
		assert.Less(t, r.store.calls.Load(), int64(100))
		assert.LessOrEqual(t, r.store.largest.Load(), int64(512))
	})
}

func TestHungCallsDoNotBlockLaterOnes(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		release := make(chan struct{})
		defer close(release)
		r.store.hook(func(dedup.Op) error { <-release; return errBoom })
		for range 4 {
			require.ErrorIs(t, doErr(r.Do(t.Context(), keyA, returning(""))), dedup.ErrUnavailable)
		}
		r.store.heal()
		time.Sleep(5 * time.Second)
		require.NoError(t, doErr(r.Do(t.Context(), keyA, returning(""))))
	})
}

func TestCloseEndsWaitsAndLetsWorkFinish(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		finish, waiter := r.hold(t, "a"), make(chan error, 1)
		go func() { waiter <- doErr(r.Do(t.Context(), keyA, returning(""))) }()
		synctest.Wait()
		require.ErrorContains(t, r.Close(), "still running")
		require.ErrorIs(t, <-waiter, dedup.ErrClosed)
		finish(nil)
		assert.Equal(t, dedup.Done, r.state(t, "a"))
	})
}

func TestCacheNeverOutlivesRetention(t *testing.T) {
	simulate(t, dedup.Config{CacheSize: 2, Retention: time.Hour}, func(t *testing.T, r *rig) {
		h := r.Middleware(r.effect)
		storeCalls := func(id string) int64 {
			before := r.store.calls.Load()
			require.NoError(t, errOf(h(newMessage(id))))
			return r.store.calls.Load() - before
		}
		assert.EqualValues(t, []int64{2, 0, 2, 2, 1}, []int64{storeCalls("a"), storeCalls("a"), storeCalls("b"), storeCalls("c"), storeCalls("a")})
		_, err := r.Forget(t.Context(), "", "b", false)
		require.NoError(t, err)
		assert.EqualValues(t, 2, storeCalls("b"))
		time.Sleep(time.Hour)
		assert.EqualValues(t, 2, storeCalls("c"))
		assert.Equal(t, map[string]int{"a": 1, "b": 2, "c": 2}, r.ledger.Counts())
	})
}

func TestLock(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		var inside atomic.Int32
		var wg sync.WaitGroup
		for range 3 {
			wg.Go(func() {
				assert.NoError(t, r.Lock(t.Context(), keyA, func(ctx context.Context) error {
					assert.EqualValues(t, 1, inside.Add(1))
					defer inside.Add(-1)
					time.Sleep(90 * time.Second)
					r.ledger.Add("a")
					return ctx.Err()
				}))
			})
		}
		synctest.Wait()
		require.ErrorIs(t, r.Lock(t.Context(), dedup.Call{Key: "a", Wait: time.Second}, nil), dedup.ErrBusy)
		wg.Wait()
		assert.Equal(t, 3, r.ledger.Count("a"))
		status, err := r.Inspect(t.Context(), "lock", "a")
		require.NoError(t, err)
		assert.Equal(t, dedup.Absent, status.State)
	})
}

func TestForgetNeedsForceForALiveClaim(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		finish := r.hold(t, "a")
		_, err := r.Forget(t.Context(), "", "a", false)
		require.ErrorIs(t, err, dedup.ErrBusy)
		finish(nil)
		for _, want := range []bool{true, false} {
			found, err := r.Forget(t.Context(), "", "a", false)
			require.NoError(t, err)
			assert.Equal(t, want, found)
		}
	})
}

func TestBadSettingsAreNamed(t *testing.T) {
	for want, config := range map[string]dedup.Config{
		"Namespace is required": {},
		"Namespace may have":    {Namespace: strings.Repeat("n", 256)},
		"Lease is 30ns":         {Namespace: "n", Lease: 30},
		"Retention is -1h":      {Namespace: "n", Retention: -time.Hour},
		"MaxRun":                {Namespace: "n", MaxRun: -1},
		"CacheSize":             {Namespace: "n", CacheSize: -1},
	} {
		_, err := dedup.New(memstore.New(memstore.Config{}), config)
		require.ErrorContains(t, err, want)
	}
	_, err := dedup.New(nil, dedup.Config{Namespace: "n"})
	require.ErrorContains(t, err, "store is nil")
}
