package consumer

import (
	"context"
	"slices"
	"sync"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/watermilldedup/watermill-dedup/internal/clock"
	"github.com/watermilldedup/watermill-dedup/internal/policy"
	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
)

const (
	// renewEvery leaves room for a missed round under an expiry of 30 s.
	renewEvery = 10 * time.Second
	// readerChecks is how often the dead queue is looked at for somebody else who reads it.
	readerChecks, readerCheckGap = 5, 20 * time.Millisecond
)

// upkeep renews the queues that have no consumer. Under a policy with expires,
// which AMQP cannot see, the broker would delete them with their messages.
//
// It has a connection of its own, as it must go on through a pause, and while the
// broker blocks the one for copies.
type upkeep struct {
	sub *subscription

	mu      sync.Mutex
	conn    *rabbit.Conn
	lastErr map[string]string // by queue, so that each is logged once
}

// keepAlive runs until ctx ends. Each queue has a loop of its own, as one may be
// waiting for a copy.
func (s *subscription) keepAlive(ctx context.Context) {
	u := &upkeep{sub: s, lastErr: map[string]string{}}
	var loops sync.WaitGroup
	queues := append(s.helperNames(), s.name())
	if s.partitions > 0 {
		queues = append(queues, s.Wanting(s.partitions))
	}
	for _, queue := range queues {
		loops.Go(func() { u.keep(ctx, queue) })
	}
	loops.Go(func() { u.reportState(ctx) })
	loops.Wait()
	if u.conn != nil {
		u.conn.Shut()
	}
}

func (u *upkeep) keep(ctx context.Context, queue string) {
	s, wasPaused := u.sub, false
	for first := true; ; first = false {
		paused, wanted := s.pause.paused(), true
		switch queue {
		case s.name(): // A short pause leaves it as it is.
			wanted = paused && wasPaused
		case s.Due(), s.Suspect(): // The session is about to consume these.
			wanted = paused || !first
		case s.Dead():
			wanted = s.hasDead.Load()
		}
		wasPaused = paused
		if wanted {
			u.report(ctx, queue, u.renew(ctx, queue))
		}
		if !clock.Sleep(ctx, renewEvery) {
			return
		}
	}
}

func (u *upkeep) report(ctx context.Context, queue string, err error) {
	// The session reports a broker that is away.
	if err == nil || ctx.Err() != nil || u.sub.health.broker() != nil && !u.sub.pause.paused() {
		return
	}
	u.mu.Lock()
	repeated := u.lastErr[queue] == err.Error()
	u.lastErr[queue] = err.Error()
	u.mu.Unlock()
	if !repeated {
		u.sub.log.Warn("consumer: cannot renew a queue, so a policy with expires could delete it", "name", queue, "error", err)
	}
}

func (u *upkeep) connect(ctx context.Context) (*rabbit.Conn, error) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.conn == nil || u.conn.IsClosed() {
		conn, err := u.sub.dialer.Named("upkeep").Dial(ctx)
		if err != nil {
			return nil, err
		}
		u.conn = conn
	}
	return u.conn, nil
}

// renew reads from a queue, which is the only thing that renews a quorum queue.
// Handing the message back would spend its delivery limit, so it is copied on.
func (u *upkeep) renew(ctx context.Context, queue string) error {
	s := u.sub
	conn, err := u.connect(ctx)
	if err != nil {
		return err
	}
	return conn.WithChannel(ctx, func(ch *amqp.Channel) error {
		state, err := ch.QueueDeclarePassive(queue, true, false, false, false, nil)
		keepsOrder := queue == s.name() && (s.ordered || s.main.singleActive() || s.mainUnknown)
		if err != nil || state.Consumers > 0 || keepsOrder || queue == s.Dead() && isBeingWalked(ch, state) {
			return err
		}
		d, found, err := ch.Get(queue, false)
		if err != nil || !found {
			return err
		}
		if err := s.copyOn(ctx, d, queue, conn.FrameSize()); err != nil {
			return err
		}
		return d.Ack(false)
	})
}

// isBeingWalked reports whether somebody else is reading a dead queue. dedupctl
// does so in short steps, and must go round again if a message is moved under it.
func isBeingWalked(ch *amqp.Channel, before amqp.Queue) bool {
	for i := 0; i < readerChecks && before.Messages > 0; i++ {
		time.Sleep(readerCheckGap)
		state, err := ch.QueueDeclarePassive(before.Name, true, false, false, false, nil)
		if err == nil && (state.Consumers > 0 || state.Messages < before.Messages) {
			return true
		}
		before = state
	}
	return false
}

// copyOn copies a message that was read from queue to where it should be now.
func (s *subscription) copyOn(ctx context.Context, d amqp.Delivery, queue string, frameSize int) error {
	if queue == s.Dead() {
		out, _ := s.PutBack(&d, "", frameSize)
		return s.copier.deliver(ctx, ctx, out)
	}
	history, unreadable := s.restore(&d, queue)
	if d.Redelivered {
		history = policy.CountReturn(history, map[string]policy.Source{s.Due(): policy.FromDue, s.Suspect(): policy.FromSuspect}[queue])
	}
	now := time.Now()
	if history.Due.IsZero() { // A copy without a due time is due when it leaves its wait queue.
		history.Due = now.Add(s.waitOf(queue))
	}
	decision := policy.Decision{Action: policy.Wait, History: history}
	if unreadable != nil {
		decision = policy.Parked(history, unreadable, now)
	}
	_, err := s.copier.copy(ctx, ctx, order{delivery: d, decision: decision, now: now, mayPark: true})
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
	names := slices.DeleteFunc(s.helperNames(), func(name string) bool { return name == s.Dead() })
	_ = conn.WithChannel(ctx, func(ch *amqp.Channel) error {
		for _, name := range names {
			state, err := ch.QueueDeclarePassive(name, true, false, false, false, nil)
			if err != nil || state.Messages+state.Consumers > 0 {
				return err
			}
		}
		for _, name := range names {
			if _, err := ch.QueueDelete(name, false, false, false); err != nil {
				return err
			}
		}
		return nil
	})
}
