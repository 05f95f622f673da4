package dedup_test

import (
	"context"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

func TestOutageOfThreeQuartersOfTheLeaseCancelsNothing(t *testing.T) {
	for begins := time.Duration(0); begins < 12*time.Second; begins += 490 * time.Millisecond {
		simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
			require.NoError(t, doErr(r.Do(t.Context(), keyA, func(ctx context.Context) ([]byte, error) {
				time.Sleep(begins)
				r.store.fail()
				time.Sleep(23 * time.Second)
				r.store.heal()
				time.Sleep(time.Minute)
				return nil, ctx.Err()
			})), "the outage began after %v", begins)
		})
	}
}

// finishInAnOutage handles keys, each twice at once, while fault keeps the store away for three leases.
func (r *rig) finishInAnOutage(t *testing.T, keys int, fault func(dedup.Op) error) {
	h := r.Middleware(func(msg *message.Message) ([]*message.Message, error) {
		time.Sleep(200 * time.Millisecond)
		return r.effect(msg)
	})
	var wg sync.WaitGroup
	for i := range 2 * keys {
		wg.Go(func() { assert.NoError(t, errOf(h(newMessage(fmt.Sprint(i/2))))) })
	}
	time.Sleep(100 * time.Millisecond)
	r.store.hook(fault)
	time.Sleep(9 * time.Second)
	r.store.heal()
	wg.Wait()
}

func TestWorkThatFinishedInAnOutageDoesNotRunAgain(t *testing.T) {
	for name, fault := range map[string]func(dedup.Op) error{
		"the store fails":       func(dedup.Op) error { return errBoom },
		"the store hangs":       func(dedup.Op) error { time.Sleep(7 * time.Second); return errBoom },
		"only completions fail": failing(dedup.Complete, 0),
		"only completions hang": failing(dedup.Complete, 4*time.Second),
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, dedup.Config{Lease: 3 * time.Second}, func(t *testing.T, r *rig) {
				r.finishInAnOutage(t, 16, fault)
				time.Sleep(time.Minute)
				assert.Equal(t, 16, r.ledger.Keys())
				assert.Empty(t, r.ledger.Doubled())
				for key := range r.ledger.Counts() {
					assert.Equal(t, dedup.Done, r.state(t, key))
				}
			})
		})
	}
}

// failing fails one verb, after a pause.
func failing(verb dedup.Verb, pause time.Duration) func(dedup.Op) error {
	return func(op dedup.Op) error {
		if op.Verb != verb {
			return nil
		}
		time.Sleep(pause)
		return errBoom
	}
}

// finishUnrecorded completes key "a" while fault lasts.
func (r *rig) finishUnrecorded(t *testing.T, fault func(dedup.Op) error) {
	require.NoError(t, doErr(r.Do(t.Context(), keyA, func(context.Context) ([]byte, error) {
		r.store.hook(fault)
		return []byte("first"), nil
	})))
	require.Equal(t, 1, r.Events.Count(dedup.Unrecorded))
}

func TestUnrecordedWorkIsRecordedOnceTheStoreIsBack(t *testing.T) {
	for name, prompt := range map[string]func(*testing.T, *rig){
		"by itself": func(*testing.T, *rig) { time.Sleep(time.Second) },
		"on Close":  func(t *testing.T, r *rig) { require.NoError(t, r.Close()) },
		"before any new claim": func(t *testing.T, r *rig) {
			r.store.hook(func(op dedup.Op) error {
				if op.Verb == dedup.Claim {
					assert.Equal(t, dedup.Done, r.state(t, "a"))
				}
				return nil
			})
			require.NoError(t, doErr(r.Do(t.Context(), dedup.Call{Key: "b"}, returning(""))))
		},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
				r.finishUnrecorded(t, func(dedup.Op) error { return errBoom })
				time.Sleep(time.Hour)
				r.store.heal()
				prompt(t, r)
				replica := testenv.NewGuard(t, r.store.store, dedup.Config{Namespace: "test"})
				status, err := replica.Inspect(t.Context(), "", "a")
				require.NoError(t, err)
				assert.Equal(t, "first", string(status.Result))
				assert.InDelta(t, 23, status.TTL.Hours(), 0.1, "the retention counts from the work's end")
			})
		})
	}
}

func TestCompletionThatTheStoreNeverTakesHoldsUpNoOtherKey(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		r.finishUnrecorded(t, func(op dedup.Op) error {
			if op.Verb == dedup.Complete && op.ID.Key == "a" {
				return errBoom
			}
			return nil
		})
		time.Sleep(time.Second)
		require.NoError(t, doErr(r.Do(t.Context(), dedup.Call{Key: "b"}, returning(""))))
		result, err := r.Do(t.Context(), keyA, returning("second"))
		require.NoError(t, err)
		assert.Equal(t, "first", string(result.Data))

		forgotten, err := r.Forget(t.Context(), "", "a", false)
		require.NoError(t, err)
		assert.True(t, forgotten)
		r.store.heal()
		result, err = r.Do(t.Context(), keyA, returning("third"))
		require.NoError(t, err)
		assert.Equal(t, "third", string(result.Data))
	})
}

func TestCompletionOnAShardThatIsDownHoldsUpNoOtherKey(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		r.finishUnrecorded(t, func(op dedup.Op) error {
			if op.ID.Key == "a" {
				return errBoom
			}
			return nil
		})
		require.NoError(t, doErr(r.Do(t.Context(), dedup.Call{Key: "b"}, returning(""))))
		calls := r.store.calls.Load()
		require.NoError(t, doErr(r.Do(t.Context(), dedup.Call{Key: "c"}, returning(""))))
		assert.EqualValues(t, 2, r.store.calls.Load()-calls)

		require.NoError(t, r.Close())
		assert.Contains(t, r.Log.String(), "given up")
	})
}

func TestRenewalThatHangsDoesNotCostTheLease(t *testing.T) {
	simulate(t, dedup.Config{Lease: 3 * time.Second}, func(t *testing.T, r *rig) {
		require.NoError(t, doErr(r.Do(t.Context(), keyA, func(ctx context.Context) ([]byte, error) {
			r.store.hook(failing(dedup.Renew, 20*time.Second))
			time.Sleep(time.Second)
			r.store.heal()
			time.Sleep(time.Minute)
			return nil, ctx.Err()
		})))
	})
}

func TestStoreThatRefusesOnlyClaimsIsNotLoggedAsRecovered(t *testing.T) {
	simulate(t, dedup.Config{}, func(t *testing.T, r *rig) {
		r.store.fail(dedup.Claim)
		call := func() error {
			_, err := r.Do(t.Context(), dedup.Call{Key: "a"}, returning(""))
			return err
		}
		for range 20 { // Each failed claim is withdrawn, by a release that succeeds.
			require.ErrorIs(t, call(), dedup.ErrUnavailable)
			time.Sleep(300 * time.Millisecond)
		}
		assert.NotContains(t, r.Log.String(), "works again")

		r.store.heal()
		time.Sleep(time.Second)
		require.NoError(t, call())
		assert.Contains(t, r.Log.String(), "works again")
	})
}
