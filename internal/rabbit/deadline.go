package rabbit

import (
	"context"
	"time"
)

// deadlineSlack is the share of the timeout by which a send may get longer.
const deadlineSlack = 100

// sharedDeadline is the context of the sends that begin before until.
type sharedDeadline struct {
	ctx   context.Context
	until time.Time
}

// sendContext returns a context with at least the timeout left. Sends that begin at
// about the same time share one, as a timer for each is a tenth of the work of
// publishing a small message.
func (s *Sender) sendContext() context.Context {
	now := time.Now()
	if latest := s.deadline.Load(); latest != nil && now.Before(latest.until) {
		return latest.ctx
	}
	until := now.Add(s.timeout / deadlineSlack)
	ctx, cancel := context.WithDeadline(s.ctx, until.Add(s.timeout))
	_ = cancel // It ends by itself, or with the Sender.
	s.deadline.Store(&sharedDeadline{ctx, until})
	return ctx
}
