package sqldb

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

// Each case is a database that takes perStep for a step of any width, as one does
// that waits for its disk, and rows that expired at a steady rate.
func TestPurgeGainsOnASteadyRate(t *testing.T) {
	for name, c := range map[string]struct {
		perStep    time.Duration
		perSecond  int
		leastGain  float64
		mostOfTime float64
	}{
		"a trickle":                         {5 * time.Millisecond, 10, 2, 0.05},
		"a thousand a second":               {50 * time.Millisecond, 1000, 2, 0.1},
		"half of what a connection does":    {50 * time.Millisecond, 10_000, 2, 1},
		"thrice what one connection can do": {50 * time.Millisecond, 60_000, 1.2, 1},
	} {
		pace := purgePace{width: 1, maxWidth: maxPurgeWidth}
		var worked, passed, cleared time.Duration
		for range 100 {
			span := time.Duration(pace.width*purgeBatch) * time.Second / time.Duration(c.perSecond)
			worked += c.perStep
			passed += c.perStep + max(pace.after(c.perStep, span), 0)
			cleared += span
		}
		assert.GreaterOrEqual(t, cleared.Seconds()/passed.Seconds(), c.leastGain, name)
		assert.LessOrEqual(t, worked.Seconds()/passed.Seconds(), c.mostOfTime, name)
	}
}

func TestPurgeLeavesTheOneWriterHalfOfTheTime(t *testing.T) {
	pace := purgePace{width: 1, maxWidth: maxPurgeWidth, exclusive: true}
	assert.Equal(t, time.Second, pace.after(time.Second, 0))
	assert.Equal(t, 1, pace.width)
}
