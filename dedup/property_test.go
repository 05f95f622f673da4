package dedup_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"pgregory.net/rapid"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/memstore"
	"github.com/watermilldedup/watermill-dedup/internal/seeded"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

// Whatever the timing, failures and lost replies: an ack means that the effect
// has happened once and its output is out, and no two owners ever overlap.
func TestStateMachineProperties(t *testing.T) {
	type plan struct {
		Key, Start, Run       int
		Failures, FailedSends int
	}
	plans := rapid.SliceOfN(rapid.Custom(func(t *rapid.T) plan {
		return plan{
			Key: rapid.IntRange(0, 3).Draw(t, "key"), Start: rapid.IntRange(0, 60).Draw(t, "start"),
			Run: rapid.IntRange(0, 70).Draw(t, "run"), Failures: rapid.IntRange(0, 2).Draw(t, "failures"),
			FailedSends: rapid.IntRange(0, 2).Draw(t, "failed sends"),
		}
	}), 1, 12)

	seeded.Check(t, func(t *rapid.T) {
		deliveries, faults := plans.Draw(t, "deliveries"), rapid.Uint64().Draw(t, "faults")
		rapid.SyncTest(t, func(t *rapid.T) {
			store := &faulty{store: memstore.New(memstore.Config{})}
			var mu sync.Mutex
			dice := rand.New(rand.NewPCG(faults, 0))
			flaky := func(dedup.Op) error {
				mu.Lock()
				defer mu.Unlock()
				if dice.IntN(20) == 0 {
					return errBoom
				}
				return nil
			}
			store.before.Store(&flaky)
			store.after.Store(&flaky)
			guards := []*testenv.Guard{testenv.NewGuard(t, store, dedup.Config{Namespace: "n"}), testenv.NewGuard(t, store, dedup.Config{Namespace: "n"})}

			var effects, sent testenv.Ledger
			var inside [4]atomic.Int32
			var wg sync.WaitGroup
			for i, p := range deliveries {
				key, emits := fmt.Sprint(p.Key), p.Key%2 == 0
				h := guards[i%2].Middleware(func(msg *message.Message) ([]*message.Message, error) {
					assert.EqualValues(t, 1, inside[p.Key].Add(1), "two owners at once")
					defer inside[p.Key].Add(-1)
					time.Sleep(time.Duration(p.Run) * time.Second)
					if p.Failures--; p.Failures >= 0 {
						return nil, errBoom
					}
					if effects.Add(key); emits {
						return []*message.Message{newMessage("out")}, context.Cause(msg.Context())
					}
					return nil, context.Cause(msg.Context())
				})
				wg.Go(func() {
					time.Sleep(time.Duration(p.Start) * time.Second)
					for {
						msg := newMessage(key)
						outputs, err := h(msg)
						if err == nil && len(outputs) > 0 {
							if p.FailedSends--; p.FailedSends >= 0 {
								err = errors.New("the publish failed")
							} else {
								sent.Add(key)
							}
						}
						if err == nil {
							assert.Equal(t, 1, effects.Count(key))
							assert.Equal(t, emits, sent.Count(key) > 0)
							msg.Ack()
							return
						}
						msg.Nack()
					}
				})
			}
			wg.Wait()
			assert.Empty(t, effects.Doubled())
			assert.Empty(t, sent.Doubled())
		})
	})
}
