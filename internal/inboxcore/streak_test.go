package inboxcore

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

// The worst traffic has a duplicate in each batch that bets.
func TestLostBetsAreFewInAnyTraffic(t *testing.T) {
	var s streak
	lost := 0
	for sent := 0; sent < 1_000_000_000; sent += 1000 {
		if s.allowsBet() {
			s.noteLostBet()
			lost++
		} else {
			s.note(1000, 1000)
		}
	}
	assert.Equal(t, 16, lost)
}

func TestADuplicateEndsTheStreak(t *testing.T) {
	var s streak
	s.note(firstStreak, firstStreak)
	assert.True(t, s.allowsBet())
	s.note(100, 99)
	assert.False(t, s.allowsBet())
}
