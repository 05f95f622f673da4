package inboxcore

import (
	"context"
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/internal/sqldb"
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

// vagueDriver fails with no SQL state, as a driver does that is wrapped carelessly.
type vagueDriver struct{ Driver[int] }

func (vagueDriver) Begin(context.Context, *sqldb.Handle, *sqldb.Query) (Own[int], int, error) {
	return nil, 0, errors.New("a key exists")
}

// Otherwise each retry of the batch would make the same bet, and lose it.
func TestAnUnknownErrorEndsTheStreak(t *testing.T) {
	postgres, err := sqldb.DialectOf("postgres")
	require.NoError(t, err)
	in := Inbox[int]{markers: markers{table: &sqldb.Handle{Dialect: postgres}}, driver: vagueDriver{}, streak: &streak{fresh: firstStreak}}
	units := make([]*unit, leastBet)
	for i := range units {
		units[i] = &unit{key: []byte{byte(i)}}
	}
	_, _, err = in.begin(t.Context(), in.newMarking(units, false))
	require.Error(t, err)
	assert.False(t, in.streak.allowsBet())
}
