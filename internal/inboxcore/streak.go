package inboxcore

import "sync"

const (
	// firstStreak is how many units in a row must be fresh before the first bet.
	firstStreak = 10_000
	// leastBet is the smallest batch that bets. With smaller ones the database has time to spare.
	leastBet = 32
)

// streak decides when a batch bets that it holds no duplicate.
//
// PostgreSQL searches the index twice for each row of an insert that skips existing
// keys, so a batch that does without is about an eighth faster. If it meets a marker
// after all, the unique index fails it before any work has run, and the server logs
// an error. Each lost bet doubles the streak that the next one needs, so those errors
// grow only with the logarithm of the traffic.
type streak struct {
	mu    sync.Mutex
	fresh int64 // This many units have been fresh since the last that was not.
	lost  int
}

func (s *streak) allowsBet() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.fresh>>s.lost >= firstStreak
}

// note counts the units of a transaction, and how many of them were fresh.
func (s *streak) note(units, fresh int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.fresh += int64(fresh)
	if fresh < units {
		s.fresh = 0
	}
}

func (s *streak) noteLostBet() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.fresh = 0
	s.lost++
}
