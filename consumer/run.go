package consumer

import (
	"bytes"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	wamqp "github.com/ThreeDotsLabs/watermill-amqp/v2/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/invoke"
	"github.com/watermilldedup/watermill-dedup/internal/policy"
	"github.com/watermilldedup/watermill-dedup/internal/usercode"
)

// How long a message may wait in its slot before the broker is asked to hold it.
const (
	ownerWait = 50 * time.Millisecond // enough for a twin that is about to finish
	storeWait = time.Minute           // no other message could use the slot
)

var (
	errStopped = errors.New("the consumer stopped")
	errExited  = errors.New("the handler ended its goroutine")
)

// run is one pass of a job through the handler, and the message's [dedup.Hook].
type run struct {
	invoke.Run
	sub       *subscription
	job       *job
	unmark    func()
	concluded atomic.Bool // by the handler's return or by Overran, whichever is first
}

// runJob runs on a worker, and returns when the handler does.
func (s *subscription) runJob(j *job) {
	session := j.lane.session
	unmark, mayRun := s.markRun(j)
	if !mayRun {
		return
	}
	r := &run{sub: s, job: j, unmark: unmark}
	r.Terms = dedup.Terms{OwnerWait: ownerWait, StoreWait: storeWait, Stop: session.stopping.Done(), Early: j.looking}
	if s.config.Ordered && s.config.RateLimit == 0 && !j.looking {
		r.Terms.Next = r.next
	}
	if j.lane.source == policy.FromSuspect {
		r.Terms.StoreWait = ownerWait // While it is in hand, a crash counts against it.
	}
	result := invoke.Result{Err: errExited}
	defer func() {
		if r.concluded.Swap(true) {
			s.scheduler.addStuck(-1)
		} else {
			r.conclude(result)
		}
	}()
	if session.stopped() {
		result.Err = errStopped
		return
	}
	if late, found := s.late.take(j); found {
		result = late
		return
	}
	msg, err := s.message(j, s.config.Marshaler)
	if err != nil {
		result.Err = dedup.Permanent(fmt.Errorf("the message cannot be decoded: %w", err))
		return
	}
	dedup.SetHook(msg, r)
	result = s.handle(r, msg)
	if panicked, ok := errors.AsType[*usercode.Panic](result.Err); ok {
		s.log.Error("consumer: a handler panicked", "error", result.Err, "stack", panicked.Stack)
	}
}

func (r *run) conclude(result invoke.Result) {
	r.unmark()
	r.job.isolation.leave(r.job)
	r.sub.settle(r.job, result)
}

// next returns the message that runs after this one, unless that is in doubt.
func (r *run) next() *message.Message {
	j := r.sub.turns.second(onlyKey)
	if j == nil || j.delivery.Redelivered || j.lane.session.stopped() {
		return nil
	}
	msg, _ := r.sub.message(j, r.sub.config.Marshaler) // Its own run reports an error.
	return msg
}

// StoreFailed implements [dedup.Hook].
func (r *run) StoreFailed(err error) { r.sub.health.storeFailed(err) }

// Overran implements [dedup.Hook]. A retry would run beside the stuck handler,
// so err is permanent, and parks the message.
func (r *run) Overran(err error) {
	if !r.concluded.Swap(true) {
		r.sub.scheduler.addStuck(1)
		r.conclude(invoke.Result{Err: err})
	}
}

// message decodes a job.
func (s *subscription) message(j *job, marshaler wamqp.Marshaler) (msg *message.Message, err error) {
	d := j.delivery
	d.Body = bytes.Clone(d.Body) // A retry must not see what a handler wrote into it.
	err = usercode.Call(func() error {
		msg, err = marshaler.Unmarshal(d)
		return err
	})
	if err != nil {
		return nil, err
	}
	if msg == nil {
		return nil, errors.New("the marshaler returned no message")
	}
	if j.history.Trace != "" && msg.Metadata != nil {
		msg.Metadata.Set(invoke.TraceKey, j.history.Trace)
	}
	msg.SetContext(s.handlers)
	SetDelivery(msg, Delivery{
		Queue: s.name(), Exchange: d.Exchange, RoutingKey: d.RoutingKey, Attempt: j.history.Attempts + 1,
		Type: d.Type, CorrelationID: d.CorrelationId, ReplyTo: d.ReplyTo, ContentType: d.ContentType, ContentEncoding: d.ContentEncoding,
		MessageID: d.MessageId, AppID: d.AppId, UserID: d.UserId, Expiration: d.Expiration, Priority: d.Priority, Timestamp: d.Timestamp,
	})
	return msg, nil
}

// anyMessage is message for a job that the user's marshaler may refuse.
func (s *subscription) anyMessage(j *job) *message.Message {
	msg, err := s.message(j, s.config.Marshaler)
	if err != nil {
		msg, _ = s.message(j, Marshaler{}) // Ours decodes anything.
	}
	return msg
}
