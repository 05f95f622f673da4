package consumer

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/watermilldedup/watermill-dedup/internal/policy"
)

const (
	adjustEvery = 50 * time.Millisecond
	// pollEvery is how often the start and the end of a session look whether they are done.
	pollEvery = 2 * time.Millisecond
	// settledAfter is how long a process must have run before it takes suspects,
	// who would be blamed if it ended.
	settledAfter = time.Second
)

var errCancelled = errors.New("the broker cancelled the subscription, or the connection was lost")

// session is one channel's worth of consuming. A delivery can be acked only in
// its own session; when that ends, the broker takes back all that are not.
//
// One goroutine at a time makes requests on the channel: first in open, then in serve.
type session struct {
	*lifetime
	sub    *subscription
	link   *link
	ch     *amqp.Channel
	closed chan *amqp.Error
	done   chan struct{} // closed once it has been served
	acks   acks
	began  time.Time
	routes bool // its deliveries go on to the partitions

	main, due, suspects *lane // the last two are nil if it takes no copies
	lanes               []*lane
	tags                int
	standby             standby
	wakeUp              chan struct{}

	intakes  atomic.Int32 // goroutines that receive deliveries
	inHand   atomic.Int32
	securing atomic.Int32 // redeliveries whose copy is on its way

	mu        sync.Mutex
	returning []*job // to go back, once no consumer of ours would get them again
}

// newSession returns a session that consumes queue: the main one with its helpers,
// or a partition.
func (l *link) newSession(queue declaration) (*session, error) {
	s := l.sub
	ch, err := l.channel()
	if err != nil {
		return nil, err
	}
	n := &session{
		lifetime: newLifetime(l.alive, l.stopping), sub: s, link: l, ch: ch, closed: ch.NotifyClose(make(chan *amqp.Error, 1)),
		done: make(chan struct{}), began: time.Now(), wakeUp: make(chan struct{}, 1),
	}
	// These fail only once the channel is closed, and the lanes see that.
	n.acks.send = func(tag uint64, multiple bool) { _ = ch.Ack(tag, multiple) }
	n.acks.sendNack = func(tag uint64) { _ = ch.Nack(tag, false, true) }
	n.acks.setGather(1)

	isMain := queue.name == s.name()
	n.routes = isMain && s.partitions > 0
	prefetch := s.config.Prefetch
	n.main = n.addLane(policy.FromMain, queue, prefetch, s.firstWidth())
	if isMain && s.hasHelpers {
		n.due = n.addLane(policy.FromDue, s.helper(s.Due()), prefetch, 1)
		n.suspects = n.addLane(policy.FromSuspect, s.helper(s.Suspect()), 1, 1)
	}
	for i := range l.leftPartitions {
		n.addLane(policy.FromDue, s.partition(i), prefetch, s.config.Concurrency)
	}
	return n, nil
}

func (s *session) addLane(source policy.Source, queue declaration, prefetch, base int) *lane {
	l := &lane{
		session: s, source: source, queue: queue, inPlace: s.sub.policy.InPlace(source),
		window: newWindow(s.sub.config.Concurrency, prefetch, base),
	}
	s.lanes = append(s.lanes, l)
	return l
}

// firstWidth is the width at which the main queue's window starts. It cannot
// widen on an ordered queue, or behind a single active consumer, which a queue we
// cannot inspect may have.
func (s *subscription) firstWidth() int {
	width := 1
	switch {
	case s.ordered || s.main.singleActive():
		width = s.config.Prefetch
	case s.mainUnknown:
		width = s.config.Concurrency
	}
	if limit := s.config.RateLimit; limit > 0 { // A minute's work is well within the consumer timeout.
		width = int(min(float64(width), 1+limit*time.Minute.Seconds()))
	}
	return width
}

// serve runs an open session until it has closed.
func (s *session) serve() {
	defer s.close()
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
	for _, l := range s.lanes {
		wanted := true
		switch l {
		case s.due:
			wanted = takesCopies
		case s.suspects:
			wanted = takesCopies && time.Since(s.sub.began) >= settledAfter
		}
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
func (s *session) request(fn func(*amqp.Channel) error) error { return s.link.request(s.ch, fn) }

func (s *session) inspect(queue string) (amqp.Queue, error) { return s.link.inspect(s.ch, queue) }

// wake has serve adjust the lanes now.
func (s *session) wake() {
	select {
	case s.wakeUp <- struct{}{}:
	default:
	}
}

// end ends the session. If that was lost, rather than ended by our choice, the whole
// link ends too. Only the first cause counts, whichever call passes it on.
func (s *session) end(cause error) {
	s.lifetime.end(cause)
	if first := context.Cause(s.alive); !errors.Is(first, context.Canceled) {
		s.link.end(first)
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
