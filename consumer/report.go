package consumer

import (
	"context"
	"log/slog"
	"strconv"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/clock"
	"github.com/watermilldedup/watermill-dedup/internal/policy"
	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
	"github.com/watermilldedup/watermill-dedup/internal/usercode"
)

const (
	reportEvery = 5 * time.Second
	// brokerTimeHeader is what RabbitMQ can be set to stamp on each message, in Unix milliseconds.
	brokerTimeHeader = "timestamp_in_ms"
	// maxClockSkew is how far ahead a timestamp may be before it is taken for another unit.
	maxClockSkew = time.Minute
)

func (s *subscription) observe(event dedup.Event) {
	if s.config.Observer != nil {
		usercode.Notify(s.log, "the observer", func() { s.config.Observer(s.handlers, event) })
	}
}

// identity returns the name that the Guard has, or would have, for j's message.
func (s *subscription) identity(j *job) dedup.ID {
	if j.identity.Scope != "" {
		return j.identity
	}
	if s.config.Guard == nil {
		return dedup.ID{Scope: s.name(), Key: j.id()}
	}
	call, _ := s.config.Dedup.Call(s.anyMessage(j)) // It may have been parked for having no key.
	return dedup.ID{Namespace: s.config.Guard.Namespace(), Scope: call.Scope, Key: call.Key}
}

// report logs what was decided for a job, and tells the observer.
func (s *subscription) report(j *job, d policy.Decision) {
	if d.Outcome == "" {
		return
	}
	id := s.identity(j)
	id.Key = id.Key[:min(len(id.Key), dedup.MaxKey)]
	log := func() *slog.Logger { // Deferrals are frequent, and are not logged.
		return s.log.With("namespace", id.Namespace, "scope", id.Scope, "key", id.Key, "id", j.id(), "attempts", d.History.Attempts)
	}
	switch d.Outcome {
	case dedup.Retried:
		log().Warn("consumer: a message failed and will be retried", "in", d.Delay, "error", d.Err)
	case dedup.DeadLettered:
		log().Error("consumer: a message was parked", "to", s.Dead(), "error", d.Err)
	}
	s.observe(dedup.Event{ID: id, Outcome: d.Outcome, Duration: d.Delay, Err: d.Err})
}

// reportAge tells the observer how old a message was when its run began, if that is known.
func (s *subscription) reportAge(j *job) {
	sent := j.delivery.Timestamp
	if stamp, stamped := j.delivery.Headers[brokerTimeHeader]; stamped {
		if millis, err := strconv.ParseInt(rabbit.Text(stamp), 10, 64); err == nil {
			sent = time.UnixMilli(millis)
		}
	}
	if sent.Unix() <= 0 || sent.After(j.started.Add(maxClockSkew)) || s.config.Observer == nil {
		return
	}
	// The wait that a producer asked for is no lag.
	if due, _ := delayedUntil(&j.delivery); due.After(sent) {
		sent = due
	}
	s.observe(dedup.Event{ID: s.identity(j), Outcome: dedup.Delivered, Duration: max(j.started.Sub(sent), 0)})
}

// reportState tells the observer of the queue's state every few seconds, until ctx ends.
func (u *upkeep) reportState(ctx context.Context) {
	s := u.sub
	if s.config.Observer == nil {
		return
	}
	tell := func(state *dedup.QueueState) {
		s.observe(dedup.Event{ID: dedup.ID{Scope: s.name()}, Outcome: dedup.QueueReport, Queue: state})
	}
	defer tell(nil)
	select {
	case <-s.up:
	case <-ctx.Done():
		return
	}
	for {
		state := &dedup.QueueState{
			Running: s.scheduler.running(), Slots: s.config.Concurrency, Paused: s.pause.paused(),
			Connected: s.health.broker() == nil, Outage: s.outage.problem() != nil,
		}
		state.Depth, _ = u.count(ctx) // The session reports a broker that is away.
		tell(state)
		if !clock.Sleep(ctx, reportEvery) {
			return
		}
	}
}

func (u *upkeep) count(ctx context.Context) (*dedup.QueueDepth, error) {
	s, depth := u.sub, &dedup.QueueDepth{}
	ctx, cancel := context.WithTimeout(ctx, reportEvery)
	defer cancel()
	conn, err := u.connect(ctx)
	if err != nil {
		return nil, err
	}
	queues := append(s.helperNames(), s.name())
	for i := range s.partitions {
		queues = append(queues, s.Partition(i))
	}
	err = conn.WithChannel(ctx, func(ch *amqp.Channel) error {
		for _, queue := range queues {
			if queue == s.Dead() && !s.hasDead.Load() {
				continue
			}
			state, err := ch.QueueDeclarePassive(queue, true, false, false, false, nil)
			switch {
			case err != nil:
				return err
			case queue == s.Dead():
				depth.Parked += state.Messages
			case s.waitOf(queue) > 0:
				depth.Waiting += state.Messages
			default:
				depth.Ready += state.Messages
			}
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return depth, nil
}
