package dedup_test

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

func TestLockKeepsTheStableKeyOfItsCaller(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		account := dedup.Call{Key: "account-7"}
		h := r.Middleware(func(msg *message.Message) ([]*message.Message, error) {
			return nil, r.Lock(msg.Context(), account, func(ctx context.Context) error {
				assert.Equal(t, dedup.StableKey(msg.Context()), dedup.StableKey(ctx))
				r.ledger.Add(dedup.StableKey(ctx))
				return doErr(r.Do(ctx, dedup.Call{Scope: "charge", Key: "order-1"}, func(ctx context.Context) ([]byte, error) {
					assert.Equal(t, "a24222d2-62d8-8238-a648-fc1c8630d985", dedup.StableKey(ctx))
					return nil, nil
				}))
			})
		})
		require.NoError(t, errOf(h(newMessage("first"))))
		require.NoError(t, errOf(h(newMessage("second"))))
		assert.Equal(t, 2, r.ledger.Keys())
		require.NoError(t, r.Lock(t.Context(), account, func(ctx context.Context) error {
			assert.Empty(t, dedup.StableKey(ctx), "a lock is not a unit of work")
			return nil
		}))
	})
}

func TestLockSaysThatItWasLost(t *testing.T) {
	for name, lose := range map[string]func(*testing.T, *rig){
		"to an outage": func(_ *testing.T, r *rig) {
			r.store.fail()
			time.Sleep(time.Minute)
			r.store.heal()
		},
		"to a store that forgot, between renewals": func(t *testing.T, r *rig) {
			_, err := r.Forget(t.Context(), "lock", "a", true)
			require.NoError(t, err)
		},
		"after MaxRun": func(*testing.T, *rig) { time.Sleep(time.Hour) },
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
				err := r.Lock(t.Context(), keyA, func(context.Context) error {
					lose(t, r)
					return nil
				})
				require.ErrorIs(t, err, dedup.ErrLeaseLost)
				require.ErrorContains(t, err, "the work ran")
				assert.True(t, dedup.IsPermanent(err))
				assert.Equal(t, 1, r.Events.Count(dedup.LeaseLost))
			})
		})
	}
}

func TestLockWaitersAreServedInOrderAndAtOnce(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		var served []int
		var wg sync.WaitGroup
		start := time.Now()
		for i := range 20 {
			wg.Go(func() {
				assert.NoError(t, r.Lock(t.Context(), dedup.Call{Key: "a", Wait: 2 * time.Second}, func(context.Context) error {
					served = append(served, i)
					time.Sleep(10 * time.Millisecond)
					return nil
				}))
			})
			synctest.Wait()
		}
		wg.Wait()
		assert.True(t, slices.IsSorted(served), served)
		assert.Equal(t, 200*time.Millisecond, time.Since(start))
	})
}

func TestLockIsSharedAmongBusyProcesses(t *testing.T) {
	for _, callers := range []int{1, 7} {
		simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
			var inside atomic.Int32
			var wg sync.WaitGroup
			start := time.Now()
			for process := range 3 {
				guard := testenv.NewGuard(t, r.store, dedup.Config{Namespace: "test"})
				for range callers {
					wg.Go(func() {
						for time.Since(start) < 20*time.Second {
							assert.NoError(t, guard.Lock(t.Context(), dedup.Call{Key: "a", Wait: 2 * time.Second}, func(context.Context) error {
								assert.EqualValues(t, 1, inside.Add(1))
								defer inside.Add(-1)
								r.ledger.Add(fmt.Sprint(process))
								time.Sleep(10 * time.Millisecond)
								return nil
							}))
						}
					})
				}
			}
			wg.Wait()
			for process := range 3 {
				assert.Greater(t, r.ledger.Count(fmt.Sprint(process)), 300, r.ledger.Counts())
			}
		})
	}
}
