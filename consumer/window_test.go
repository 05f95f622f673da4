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
			for _, prefetch := range w.prefetches(width) {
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
		assert.Equal(t, want, w.prefetches(width))
		w.setWidth(width, time.Now())
		assert.False(t, w.overflow(1536<<10, 32<<20), "what is left over from before is not shed again")
	}
}
