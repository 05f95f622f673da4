package consumer

import (
	"slices"
	"time"
)

const (
	// widenAfter is how long a full window must last before the next step.
	widenAfter = 40 * time.Millisecond
	// sampleSize is how many messages show what sizes to expect.
	sampleSize = 8
	// lookahead is how much work is taken beyond what is running. More would only
	// keep messages from other replicas.
	lookahead = 250 * time.Millisecond
)

// window is how many messages the broker may send ahead from one queue. It
// starts narrow, so that a process which ends at once has taken few, and sizes
// are known before many are taken. It widens in steps while there is demand.
//
// A live consumer's prefetch cannot be changed, so each step is one more
// consumer on the channel, and narrowing cancels the last ones.
type window struct {
	steps []int // the widths that it can have, ascending
	// base is the width of the first consumer. It is above one where further
	// consumers might get nothing, as behind a single active consumer.
	base int

	widths   []int // what it was widened to, by each consumer that it has
	width    int
	inHand   int
	received int // since the width last changed
	changed  time.Time
	meanSize int // of recent messages, in bytes
	squeeze  int // if set, what the bytes in hand demand now
}

func newWindow(concurrency, prefetch, base int) window {
	steps := []int{1, base, concurrency, 2 * concurrency, prefetch}
	for step := 4; step < concurrency; step *= 2 {
		steps = append(steps, step)
	}
	steps = slices.DeleteFunc(steps, func(step int) bool { return step > prefetch })
	slices.Sort(steps)
	return window{steps: slices.Compact(steps), base: min(base, prefetch)}
}

// demand is what a window is sized from.
type demand struct {
	concurrency int
	runTime     time.Duration // of recent messages; zero if none has run
	rate        float64       // the most starts a second that are allowed; zero for any
	room        int           // bytes that this window may fill
	used        int           // of those, the bytes in hand
}

// wanted returns the width that d calls for.
func (w *window) wanted(d demand) int {
	want := float64(d.concurrency)
	if d.runTime > 0 {
		want *= 1 + float64(lookahead)/float64(d.runTime)
	}
	if d.rate > 0 {
		// Steps are up to four times apart, and the one below must still keep the rate up.
		want = min(want, 1+4*d.rate*(d.runTime+lookahead).Seconds())
	}
	// Going below the base replaces the first consumer, which hands a single active
	// consumer over. Only memory is worth that.
	want = max(want, float64(w.base))
	if w.meanSize > 0 {
		// Messages of cancelled consumers may still be in hand, so a step must also fit beside them.
		want = min(want, float64(d.room/w.meanSize), float64(w.width+max(d.room-d.used, 0)/w.meanSize))
	}
	return int(min(want, maxPrefetch))
}

// next returns the width to change to, which may be the present one.
func (w *window) next(want int, now time.Time) int {
	full := w.inHand >= w.width && now.Sub(w.changed) >= widenAfter
	switch wider := w.wider(); {
	case w.width == 0:
		return w.base
	case w.squeeze > 0:
		return w.stepAtMost(min(w.squeeze, w.width))
	case want < w.width/2:
		return w.narrowed(want)
	case wider > want:
	case w.received >= max(2*w.width, sampleSize):
		// Each consumer costs a quorum queue a command for every ack, so a window that
		// has seen its messages come and go gets to its width in one step.
		return w.stepAtMost(want)
	case full || w.received >= 2*w.width:
		return wider
	}
	return w.width
}

// wider returns the next step, or the width if it is the last.
func (w *window) wider() int {
	i, _ := slices.BinarySearch(w.steps, w.width+1)
	return w.steps[min(i, len(w.steps)-1)]
}

func (w *window) stepAtMost(n int) int {
	i, _ := slices.BinarySearch(w.steps, n+1)
	return w.steps[max(i-1, 0)]
}

// narrowed returns the widest width within n that only cancelling can reach, if any.
func (w *window) narrowed(n int) int {
	for _, width := range slices.Backward(w.widths) {
		if width <= n {
			return width
		}
	}
	return w.stepAtMost(n)
}

func (w *window) setWidth(width int, now time.Time) {
	w.squeeze = 0
	if width == w.width {
		return
	}
	// The first consumer has the whole width up to the base.
	widths := []int{min(width, w.base)}
	for _, earlier := range w.widths {
		if earlier > w.base && earlier < width {
			widths = append(widths, earlier)
		}
	}
	if width > w.base {
		widths = append(widths, width)
	}
	w.widths = widths
	w.width = width
	w.received = 0
	w.changed = now
}

// prefetches returns the prefetch of each consumer.
func (w *window) prefetches() []int {
	prefetches, below := make([]int, len(w.widths)), 0
	for i, width := range w.widths {
		prefetches[i] = width - below
		below = width
	}
	return prefetches
}

// receive counts a delivery of size bytes.
func (w *window) receive(size int) {
	w.inHand++
	w.received++
	if w.meanSize == 0 {
		w.meanSize = size
	}
	w.meanSize += (size - w.meanSize) / 16
}

// overflow notes a delivery of size bytes for which there was no room, and
// reports whether the window is too wide for such messages. If it is not, the
// excess is left over from before, and passes.
func (w *window) overflow(size, room int) bool {
	fits := max(room/size, 1)
	if w.width <= fits {
		return false
	}
	// What is in hand fills the room, so it starts again from its base if it can.
	w.squeeze = min(fits, w.base)
	w.meanSize = max(w.meanSize, size)
	return true
}
