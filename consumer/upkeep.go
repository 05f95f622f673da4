package consumer

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/watermilldedup/watermill-dedup/internal/policy"
	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
)

const (
	// renewEvery leaves room for a missed round under an expiry of 30 s.
	renewEvery = 10 * time.Second
	// readerChecks is how often a queue is looked at for somebody else who reads it.
	readerChecks, readerCheckGap = 5, 20 * time.Millisecond
)

// keepAlive renews the queues that have no consumer, until ctx ends. Under a
// policy with expires, which AMQP cannot see, the broker would delete them with
// their messages.
//
// Each round has a connection of its own, as it must go on through a pause, and
// while the broker blocks the one for copies.
func (s *subscription) keepAlive(ctx context.Context) {
	lastErr, wasPaused := "", false
	for first := true; ; first = false {
		queues, paused := s.helperNames(), s.pause.paused()
		if first && !paused {
			// The session is about to consume these, and must see their redeliveries.
			queues = slices.DeleteFunc(queues, func(name string) bool { return name == s.Due() || name == s.Suspect() })
		}
		if paused && wasPaused {
			queues = append(queues, s.name())
		}
		wasPaused = paused
		if err := s.renewAll(ctx, queues); err != nil && err.Error() != lastErr && ctx.Err() == nil {
			lastErr = err.Error()
			s.log.Warn("consumer: cannot renew a queue, so a policy with expires could delete it", "error", err)
		}
		if !sleep(ctx, renewEvery) {
			return
		}
	}
}

func (s *subscription) renewAll(ctx context.Context, queues []string) error {
	conn, err := s.dialer.Named("upkeep").Dial(ctx)
	if err != nil {
		return nil // The session reports a broker that is away.
	}
	defer conn.Shut()
	// The queues do not wait for each other, as a copy may be blocked.
	errs := make(chan error)
	for _, queue := range queues {
		go func() { errs <- s.renew(ctx, conn, queue) }()
	}
	for range queues {
		err = errors.Join(err, <-errs)
	}
	return err
}

// renew reads from a queue, which is the only thing that renews a quorum queue.
// Handing the message back would spend its delivery limit, so it is copied on.
func (s *subscription) renew(ctx context.Context, conn *rabbit.Conn, queue string) error {
	err := conn.WithChannel(ctx, func(ch *amqp.Channel) error {
		unread, err := isUnread(ch, queue)
		keepsOrder := queue == s.name() && (s.config.Ordered || s.main.singleActive() || s.mainUnknown)
		if err != nil || !unread || keepsOrder {
			return err
		}
		d, found, err := ch.Get(queue, false)
		if err != nil || !found {
			return err
		}
		if err := s.copyOn(ctx, d, queue); err != nil {
			return err
		}
		return d.Ack(false)
	})
	if err != nil {
		return fmt.Errorf("%q: %w", queue, err)
	}
	return nil
}

// isUnread reports whether nobody else reads a queue. dedupctl does so in short
// steps, and would miss a message that was moved under it.
func isUnread(ch *amqp.Channel, queue string) (bool, error) {
	most := 0
	for range readerChecks {
		state, err := ch.QueueDeclarePassive(queue, true, false, false, false, nil)
		if err != nil || state.Consumers > 0 || state.Messages < most {
			return false, err
		}
		if state.Messages == 0 {
			break
		}
		most = state.Messages
		time.Sleep(readerCheckGap)
	}
	return true, nil
}

// copyOn copies a message that was read from queue to where it should be now.
func (s *subscription) copyOn(ctx context.Context, d amqp.Delivery, queue string) error {
	if queue == s.Dead() {
		return s.copier.deliver(ctx, ctx, rabbit.BareCopy(&d, queue))
	}
	var history rabbit.History
	if queue != s.name() {
		history = s.Restore(&d)
	}
	now := time.Now()
	if history.Due.IsZero() { // A copy without a due time is due when it leaves its wait queue.
		history.Due = now.Add(s.waitOf(queue))
	}
	_, err := s.copier.copy(ctx, ctx, d, policy.Decision{Action: policy.Wait, History: history}, now)
	return err
}

// deleteTemporaryHelpers deletes the helpers of a temporary queue that has gone,
// unless one holds a message. What it leaves expires by itself.
func (s *subscription) deleteTemporaryHelpers() {
	if !s.main.temporary() {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), abandonAfter)
	defer cancel()
	conn, err := s.dialer.Dial(ctx)
	if err != nil {
		return
	}
	defer conn.Shut()
	if exists, err := s.main.find(ctx, conn); exists || err != nil {
		return
	}
	_ = conn.WithChannel(ctx, func(ch *amqp.Channel) error {
		for _, name := range s.helperNames() {
			state, err := ch.QueueDeclarePassive(name, true, false, false, false, nil)
			if err != nil || state.Messages+state.Consumers > 0 {
				return err
			}
		}
		for _, name := range s.helperNames() {
			if _, err := ch.QueueDelete(name, false, false, false); err != nil {
				return err
			}
		}
		return nil
	})
}
