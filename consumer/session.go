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
	// secureSilence is how long the start waits for a counted message. Another
	// consumer may have got it.
	secureSilence = time.Second
	// ackLinger is for a busy quorum queue, whose last acks wait in the channel and
	// would be dropped if it closed at once.
	ackLinger = 50 * time.Millisecond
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
	if err := s.secure(); err != nil {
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

// secure opens the lanes, and returns once the redeliveries at their heads have
// been copied. No handler runs meanwhile. However a process ends after that, it
// has added one return at most to any message.
func (s *session) secure() error {
	s.sub.scheduler.hold()
	defer s.sub.scheduler.release()
	for _, l := range s.lanes() {
		state, err := s.inspect(l.queue)
		if err != nil {
			return err
		}
		l.backlog = state.Messages
	}
	progress, progressed := int64(0), time.Now()
	for s.stopping.Err() == nil && time.Since(progressed) < secureSilence+copyPatience {
		if err := s.adjust(); err != nil {
			return err
		}
		delivered, cleared := int64(0), true
		for _, l := range s.lanes() {
			count := l.delivered.Load()
			delivered += count
			cleared = cleared && (!l.open() || l == s.suspects || l.headCleared.Load() || count >= int64(l.backlog))
		}
		if delivered > progress {
			progress, progressed = delivered, time.Now()
		}
		if (cleared || time.Since(progressed) > secureSilence) && s.securing.Load() == 0 {
			break
		}
		time.Sleep(pollEvery)
	}
	// The reply shows that the broker has read the acks before it.
	s.acks.flush()
	_, err := s.inspect(s.main.queue)
	return err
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

// windDown gives back what has not started, and waits for the rest.
func (s *session) windDown() {
	// Cancelling a single active consumer hands over at once. An ordered one keeps
	// its place until its message is finished, and takes no other meanwhile.
	ordered := s.sub.config.Ordered
	if ordered {
		s.acks.hold(true)
	} else {
		s.closeLanes()
	}
	for s.alive.Err() == nil && s.sub.abandoned.Err() == nil {
		s.giveBackWaiting()
		if s.inHand.Load() == 0 && (ordered || s.intakes.Load() == 0) {
			break
		}
		sleep(s.alive, pollEvery)
	}
	// While the ack of a finished message is held, no other can be on its way, so
	// cancelling is safe and spares the next one a return. Otherwise the channel is
	// just closed, which returns a message before it hands over.
	if ordered && s.due == nil && s.acks.waiting() {
		s.closeLanes()
	}
	s.acks.hold(false)
}

func (s *session) closeLanes() {
	for _, l := range s.lanes() {
		if s.alive.Err() != nil {
			return
		}
		if err := l.close(); err != nil {
			s.end(err)
		}
	}
}

// close sends the acks that are due, and returns every other delivery.
func (s *session) close() {
	s.acks.flush()
	if s.main.delivered.Load() > 0 || s.due != nil && s.due.delivered.Load() > 0 {
		sleep(s.alive, ackLinger)
	}
	s.end(nil)
	s.conn.Shut(func() { _ = s.ch.Close() })
	for s.intakes.Load() > 0 {
		time.Sleep(pollEvery)
	}
	s.giveBackWaiting()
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

// returnLater has j given back by the session's goroutine.
func (s *session) returnLater(j *job) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.alive.Err() != nil {
		j.drop()
		return
	}
	s.returning = append(s.returning, j)
	s.wake()
}

func (s *session) takeReturning() []*job {
	s.mu.Lock()
	defer s.mu.Unlock()
	returning := s.returning
	s.returning = nil
	return returning
}

func (s *session) giveBack(jobs []*job) {
	for _, j := range jobs {
		s.sub.giveBack(j)
	}
}

// giveBackWaiting gives back every job that has not started.
func (s *session) giveBackWaiting() {
	s.giveBack(s.takeReturning())
	s.giveBack(s.sub.scheduler.withdraw(s))
}
