package rabbit

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestSharedDeadlineGivesEachSendItsWholeTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const timeout = 30 * time.Second
		s := NewSender(nil, timeout)
		for range 1000 {
			deadline, _ := s.sendContext().Deadline()
			assert.GreaterOrEqual(t, time.Until(deadline), timeout)
			assert.LessOrEqual(t, time.Until(deadline), timeout+timeout/deadlineSlack)
			time.Sleep(70 * time.Millisecond)
		}
		ctx := s.sendContext()
		s.Close(0)
		assert.ErrorIs(t, context.Cause(ctx), ErrClosed)
	})
}
