package consumer

import (
	"maps"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"pgregory.net/rapid"

	"github.com/watermilldedup/watermill-dedup/internal/seeded"
)

// Seen from the broker: no unfinished delivery is ever acked, no tag is acked
// twice, and every finished one is acked soon, whatever is still running.
func TestAckGathering(t *testing.T) {
	seeded.Check(t, func(t *rapid.T) {
		unacked, tags := map[uint64]bool{}, make([]uint64, rapid.IntRange(1, 60).Draw(t, "deliveries"))
		for i := range tags {
			tags[i] = uint64(i + 1)
			unacked[tags[i]] = false
		}
		order := rapid.Permutation(tags).Draw(t, "order")[:rapid.IntRange(1, len(tags)).Draw(t, "finished")]
		pauses := rapid.SliceOfN(rapid.IntRange(0, 9), len(order), len(order)).Draw(t, "pauses")
		a := &acks{gather: rapid.IntRange(1, 16).Draw(t, "gather")}

		rapid.SyncTest(t, func(t *rapid.T) {
			a.send = func(tag uint64, multiple bool) {
				assert.Contains(t, unacked, tag, "an unknown tag closes the channel")
				maps.DeleteFunc(unacked, func(other uint64, finished bool) bool {
					covered := other == tag || multiple && other < tag
					assert.True(t, finished || !covered, "tag %d was acked while it ran", other)
					return covered
				})
			}
			for i, tag := range order {
				a.mu.Lock()
				unacked[tag] = true
				a.mu.Unlock()
				a.finish(tag)
				if pauses[i] == 0 || i == len(order)-1 {
					time.Sleep(ackDelay)
					synctest.Wait()
					assert.Len(t, unacked, len(tags)-i-1)
				}
			}
		})
	})
}

func TestAcksInOrderAreGathered(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var sent []uint64
		a := &acks{gather: 32, send: func(tag uint64, _ bool) { sent = append(sent, tag) }}
		for tag := range uint64(64) {
			a.finish(tag + 1)
		}
		assert.Equal(t, []uint64{32, 64}, sent)
	})
}

// Handlers that run at once finish out of order, and the run then grows in small steps.
func TestAcksOutOfOrderAreGathered(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var sent []uint64
		a := &acks{gather: 32, send: func(tag uint64, _ bool) { sent = append(sent, tag) }}
		for tag := uint64(2); tag <= 64; tag += 2 {
			a.finish(tag)
		}
		for tag := uint64(1); tag < 64; tag += 2 {
			a.finish(tag)
		}
		assert.Equal(t, []uint64{32, 64}, sent)
	})
}
