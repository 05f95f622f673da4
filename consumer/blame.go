package consumer

import (
	"context"
	"strconv"
	"time"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/policy"
	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
	"github.com/watermilldedup/watermill-dedup/internal/stableid"
)

// An ordered message cannot be copied to the suspects' queue, and its returns prove
// nothing, as all that are in hand go back together. So once it has come back, each
// run leaves a mark in the store until it ends. The marks that remain are crashes.
const (
	marksScope     = "consumer-returns"
	marksRetention = 24 * time.Hour
	markTimeout    = 5 * time.Second

	// markFromReturns spares a queue that counts returns the marks after one hand-over.
	markFromReturns = 2
	aloneFromMarks  = 2
	maxMarks        = 5
)

// nearLimit reports whether a redelivery should be parked before its queue drops it.
func (s *subscription) nearLimit(j *job) bool {
	returns, known := j.brokersCount()
	limit := j.lane.queue.deliveryLimit()
	if s.mainUnknown && j.lane.queue.name == s.name() {
		limit = defaultDeliveryLimit
	}
	// A Subscriber has no store for marks. But it has one key, so the first message was the one running.
	if s.config.Guard == nil && j.lane.delivered.Load() == 0 {
		return known && returns >= min(limit, defaultDeliveryLimit)/2
	}
	return known && returns >= limit*4/5
}

// markRun is called before each run. If that may not go ahead, the job has been
// parked, or put in line to run without other messages that are under suspicion.
func (s *subscription) markRun(j *job) (unmark func(), mayRun bool) {
	if !s.needsMark(j) {
		return func() {}, true
	}
	ctx, cancel := context.WithTimeout(s.handlers, markTimeout)
	defer cancel()
	guard := s.config.Guard
	identity := stableid.UUID(s.name(), rabbit.IDOf(&j.delivery), string(j.delivery.Body))
	key := func(n int) string { return identity + "-" + strconv.Itoa(n) }
	marks := 0
	for ; marks < maxMarks; marks++ {
		if status, _ := guard.Inspect(ctx, marksScope, key(marks+1)); status.State == dedup.Absent {
			break
		}
	}

	switch {
	case marks == maxMarks:
		j.isolation.leave(j)
		go s.move(j, policy.Parked(j.history, policy.ErrCrashes, time.Now()), time.Now())
		return nil, false
	case marks >= aloneFromMarks && !j.isolation.taken():
		j.isolation.join(s.isolation, onlyKey, j)
		return nil, false
	}
	// A mark that the store misses only costs one more crash.
	mark := key(marks + 1)
	if err := guard.MarkDone(ctx, marksScope, mark, marksRetention); err != nil {
		return func() {}, true
	}
	return func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(s.handlers), markTimeout)
		defer cancel()
		_, _ = guard.Forget(ctx, marksScope, mark, false)
	}, true
}

func (s *subscription) needsMark(j *job) bool {
	if !j.lane.inPlace || !j.delivery.Redelivered || s.config.Guard == nil || j.lane.session.stopped() {
		return false
	}
	returns, known := j.brokersCount()
	return !known || returns >= markFromReturns
}
