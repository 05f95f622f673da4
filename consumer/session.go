package consumer

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/watermilldedup/watermill-dedup/internal/policy"
	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
)

const (
	adjustEvery = 50 * time.Millisecond
	// pollEvery is how often the start and the end of a session look whether they are done.
	pollEvery = 2 * time.Millisecond
	// settledAfter is how long a process must have run before it takes suspects,
	// who would be blamed if it ended.
	settledAfter = time.Second
)

var errCancelled = errors.New("the broker cancelled the subscription")

// session is one connection's worth of consuming. A delivery can be acked only
// in its own session; when that ends, the broker takes back all that are not.
//
// One goroutine, in serve, makes every request on the channel.
type session struct {
	sub     *subscription
	conn    *rabbit.Conn
	ch      *amqp.Channel
	closed  chan *amqp.Error
	acks    acks
	began   time.Time
	resumed bool // this process has had a session before

	main, due, suspects *lane // the last two are nil for an ordered queue that has none
	tags                int
	standby             standby

	alive    context.Context // ends once the broker has every delivery back
	end      context.CancelCauseFunc
	stopping context.Context // ends with alive, or at a pause or shutdown
	wakeUp   chan struct{}

	intakes  atomic.Int32 // goroutines that receive deliveries
	inHand   atomic.Int32
	securing atomic.Int32 // redeliveries whose copy is on its way

	mu        sync.Mutex
	returning []*job // to go back, once no consumer of ours would get them again
}

func (s *subscription) newSession(ctx context.Context, conn *rabbit.Conn, resumed bool) (*session, error) {
	defer context.AfterFunc(ctx, conn.Abort)()
	ch, err := conn.Channel()
	if err != nil {
		return nil, err
	}
	n := &session{
		sub: s, conn: conn, ch: ch, closed: ch.NotifyClose(make(chan *amqp.Error, 1)),
		began: time.Now(), resumed: resumed, wakeUp: make(chan struct{}, 1),
	}
	alive, end := context.WithCancelCause(context.Background())
	stopping, stop := context.WithCancel(ctx)
	n.alive, n.stopping = alive, stopping
	n.end = func(cause error) {
		end(cause)
		stop()
	}
	// These fail only once the channel is closed, and the lanes see that.
	n.acks.send = func(tag uint64, multiple bool) { _ = ch.Ack(tag, multiple) }
	n.acks.sendNack = func(tag uint64) { _ = ch.Nack(tag, false, true) }
	n.acks.setGather(1)

	newLane := func(source policy.Source, queue string, prefetch, base int) *lane {
		return &lane{session: n, source: source, queue: queue, window: newWindow(s.config.Concurrency, prefetch, base)}
	}
	n.main = newLane(policy.FromMain, s.name(), s.config.Prefetch, s.firstWidth())
	if s.hasHelpers {
		n.due = newLane(policy.FromDue, s.Due(), s.config.Prefetch, 1)
		n.suspects = newLane(policy.FromSuspect, s.Suspect(), 1, 1)
	}
	return n, nil
}

// firstWidth is the width at which the main queue's window starts. It cannot
// widen behind a single active consumer, which a queue we cannot inspect may have.
func (s *subscription) firstWidth() int {
	width := 1
	switch {
	case s.main.singleActive():
		width = s.config.Prefetch
	case s.mainUnknown:
		width = s.config.Concurrency
	}
	if limit := s.config.RateLimit; limit > 0 { // A minute's work is well within the consumer timeout.
		width = int(min(float64(width), 1+limit*time.Minute.Seconds()))
	}
	return width
}

func (s *session) lanes() []*lane {
	if s.due == nil {
		return []*lane{s.main}
	}
	return []*lane{s.main, s.due, s.suspects}
}

// serve runs the session from its first delivery to its close.
func (s *session) serve() {
	// A request to a broker that hangs must not outlast shutdown.
	defer context.AfterFunc(s.sub.abandoned, func() { time.AfterFunc(abandonAfter, s.conn.Abort) })()
	defer s.close()
	if err := s.open(); err != nil {
		s.end(err)
	}
	if s.stopping.Err() == nil {
		if s.resumed && !errors.Is(s.sub.health.broker(), errResuming) {
			s.sub.log.Info("consumer: connected to RabbitMQ again")
		}
		s.sub.health.setBroker(nil)
		s.sub.reportStart(nil)
	}
	ticker := time.NewTicker(adjustEvery)
	defer ticker.Stop()
	for s.stopping.Err() == nil {
		if err := s.adjust(); err != nil {
			s.end(err)
		}
		select {
		case <-ticker.C:
		case <-s.wakeUp:
		case <-s.stopping.Done():
		}
	}
	s.windDown()
}

// adjust gives each lane its width, and then sends back what did not fit.
func (s *session) adjust() error {
	returning := s.takeReturning()
	defer s.giveBack(returning)
	takesCopies, err := s.takesCopies()
	if err != nil {
		return err
	}
	for _, l := range s.lanes() {
		wanted := l == s.main || takesCopies && (l == s.due || time.Since(s.sub.began) >= settledAfter)
		if wanted {
			d := s.sub.scheduler.demand(l.source)
			d.room = s.sub.roomFor(l.source)
			d.used = int(s.sub.bytes[l.source].Load())
			err = l.adjust(d)
		} else {
			err = l.close()
		}
		if err != nil {
			return err
		}
	}
	s.acks.setGather(s.main.width() / 8)
	return nil
}

// request makes a request on the session's channel.
func (s *session) request(fn func(*amqp.Channel) error) error {
	defer time.AfterFunc(setUpTimeout, s.conn.Abort).Stop()
	return fn(s.ch)
}

func (s *session) inspect(queue string) (state amqp.Queue, err error) {
	err = s.request(func(ch *amqp.Channel) error {
		state, err = ch.QueueDeclarePassive(queue, true, false, false, false, nil)
		return err
	})
	return state, err
}

// wake has serve adjust the lanes now.
func (s *session) wake() {
	select {
	case s.wakeUp <- struct{}{}:
	default:
	}
}

// consumerEnded ends the session, with the broker's reason if it gave one.
func (s *session) consumerEnded() {
	select {
	case exception := <-s.closed:
		if exception != nil {
			s.end(exception)
		}
	default:
	}
	s.end(errCancelled)
}
