package consumer

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestWindowWidensWithDemandUpToWhatIsWanted(t *testing.T) {
	const room = 32 << 20
	for name, test := range map[string]struct {
		demand demand
		size   int
		widths []int
	}{
		"quick handlers":    {demand{runTime: time.Millisecond}, 100, []int{1, 4, 8, 16, 32, 64, 128, 256}},
		"slow handlers":     {demand{runTime: 2 * time.Second}, 100, []int{1, 4, 8, 16, 32, 64}},
		"none has ended":    {demand{}, 100, []int{1, 4, 8, 16, 32, 64}},
		"large messages":    {demand{runTime: time.Millisecond}, 1536 << 10, []int{1, 4, 8, 16}},
		"one past the room": {demand{runTime: time.Millisecond}, 2 * room, []int{1}},
		"a rate limit":      {demand{runTime: time.Millisecond, rate: 10}, 100, []int{1, 4, 8}},
	} {
		test.demand.concurrency, test.demand.room = 64, room
		w, now := newWindow(64, 256, 1), time.Now()
		var widths []int
		for width := w.next(1, now); width != w.width; width = w.next(w.wanted(test.demand), now) {
			w.setWidth(width, now)
			widths = append(widths, width)
			sum := 0
			for _, prefetch := range w.prefetches() {
				sum += prefetch
			}
			assert.Equal(t, width, sum, name)

			now = now.Add(time.Hour)
			assert.Equal(t, width, w.next(256, now), "%s: there is no demand yet", name)
			for w.inHand < width {
				w.receive(test.size)
			}
		}
		assert.Equal(t, test.widths, widths, name)
	}
}

func TestWindowNarrowsAtOnceOnOverflow(t *testing.T) {
	for base, want := range map[int][]int{1: {1}, 256: {16}} {
		w := newWindow(64, 256, base)
		w.setWidth(256, time.Now())
		assert.True(t, w.overflow(1536<<10, 32<<20))
		width := w.next(256, time.Now())
		w.setWidth(width, time.Now())
		assert.Equal(t, want, w.prefetches())
		assert.False(t, w.overflow(1536<<10, 32<<20), "what is left over from before is not shed again")
	}
}

func TestWindowThatKnowsItsMessagesWidensInOneStep(t *testing.T) {
	w, now := newWindow(64, 256, 1), time.Now()
	w.setWidth(1, now)
	w.setWidth(4, now)
	for range sampleSize {
		w.receive(100)
	}
	w.setWidth(w.next(1000, now), now)
	assert.Equal(t, []int{1, 3, 252}, w.prefetches())

	w.setWidth(w.next(70, now), now)
	assert.Equal(t, []int{1, 3}, w.prefetches(), "handlers have become slow")
}
