package consumer

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/cenkalti/backoff/v5"

	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
)

const (
	// startTimeout is how long a broker that is not up yet is waited for.
	startTimeout = 30 * time.Second
	// abandonAfter is how long handlers get once their contexts are cancelled.
	abandonAfter = 3 * time.Second
)

// ErrDrainTimeout means that shutdown had to cancel handlers. The broker has
// their messages back.
var ErrDrainTimeout = errors.New("consumer: work was still running after Config.DrainTimeout")

// subscription feeds one queue's messages to out, across reconnects.
//
// Each lane of the current session turns deliveries into jobs. A job takes a
// slot, its message is handed out, and its verdict settles it and frees the slot.
type subscription struct {
	topology
	*broker
	log *slog.Logger
	out chan *message.Message
	// captured means that verdicts come from the capture middleware, not from
	// acks, so that a handler which acks early keeps its slot and its retries.
	captured bool

	first      *session
	slots      chan struct{}
	sending    sync.RWMutex // read-locked from the check of stop to the send on out
	diversions diversions
	stop       <-chan struct{} // closed when shutdown begins
	handlers   context.Context // cancelled after DrainTimeout
	abandoned  chan struct{}   // closed a little later
	busy       sync.WaitGroup  // lanes, slots in use, and copies
}

// connect opens the first session, waiting for a broker that is unreachable but
// not for one that refuses.
func (b *broker) connect(ctx context.Context, q Queue) (*subscription, error) {
	t, err := newTopology(b.config, q)
	if err != nil {
		return nil, err
	}
	s := &subscription{
		topology: t, broker: b, log: b.config.Logger.With("queue", t.name()),
		out: make(chan *message.Message), slots: make(chan struct{}, t.concurrency), abandoned: make(chan struct{}),
	}
	s.first, err = backoff.Retry(ctx, func() (*session, error) {
		session, err := openSession(ctx, b.dialer, t)
		if refused(err) {
			err = backoff.Permanent(err)
		}
		return session, err
	}, backoff.WithBackOff(rabbit.NewBackOff()), backoff.WithMaxElapsedTime(startTimeout), backoff.WithNotify(s.logRetry))
	if err != nil {
		return nil, s.failed(err)
	}
	return s, nil
}

func (s *subscription) failed(err error) error {
	return fmt.Errorf("consumer: queue %q: %w", s.name(), err)
}

func (s *subscription) logRetry(err error, pause time.Duration) {
	s.log.Warn("consumer: not connected to RabbitMQ; trying again", "error", err, "in", pause.Round(time.Millisecond))
}

// run consumes until ctx ends, then drains and closes out.
func (s *subscription) run(ctx context.Context) error {
	defer s.closeOut()
	handlers, cancelHandlers := context.WithCancelCause(context.WithoutCancel(ctx))
	defer cancelHandlers(nil)
	s.stop, s.handlers = ctx.Done(), handlers

	next, pauses := s.first, rabbit.NewBackOff()
	for next != nil {
		session := next
		for _, lane := range session.lanes {
			s.busy.Go(func() { s.forward(session, lane) })
		}
		select {
		case <-session.ctx.Done():
		case <-ctx.Done():
			defer session.close()
			return s.drain(cancelHandlers)
		}
		session.close()
		if time.Since(session.began) > pauses.MaxInterval {
			pauses.Reset()
		}
		next = s.reconnect(ctx, context.Cause(session.ctx), pauses)
	}
	return s.drain(cancelHandlers)
}

// closeOut closes out, once nothing is about to send on it.
func (s *subscription) closeOut() {
	s.sending.Lock()
	defer s.sending.Unlock()
	close(s.out)
}

// reconnect returns a new session, or nil once ctx ends.
func (s *subscription) reconnect(ctx context.Context, err error, pauses backoff.BackOff) *session {
	for ctx.Err() == nil {
		pause := pauses.NextBackOff()
		s.logRetry(err, pause)
		if !sleep(pause, s.stop, nil) {
			break
		}
		var session *session
		if session, err = openSession(ctx, s.dialer, s.topology); err != nil {
			continue
		}
		if err = session.consume(ctx); err == nil {
			session.resumed.Store(true)
			s.log.Info("consumer: connected to RabbitMQ again")
			return session
		}
		session.close()
	}
	return nil
}

func (s *subscription) drain(cancelHandlers context.CancelCauseFunc) error {
	drained := make(chan struct{})
	go func() {
		s.busy.Wait()
		close(drained)
	}()
	if !sleep(s.config.DrainTimeout, drained, nil) {
		return nil
	}
	cancelHandlers(ErrDrainTimeout)
	sleep(min(abandonAfter, s.config.DrainTimeout), drained, nil)
	close(s.abandoned)
	sleep(abandonAfter/10, drained, nil) // for all but a handler that is stuck
	return fmt.Errorf("%w: queue %q", ErrDrainTimeout, s.name())
}

// forward dispatches a lane's deliveries until the session or the
// subscription ends.
func (s *subscription) forward(session *session, l lane) {
	settled := s.ordered
	for {
		select {
		case delivery, open := <-l.deliveries:
			if !open {
				session.laneClosed()
				return
			}
			if j := s.newJob(session, l.kind, delivery); !s.divert(j) {
				if !settled {
					settled = true
					time.Sleep(settleIn - time.Since(session.began))
				}
				s.dispatch(j)
			}
		case <-session.ctx.Done():
			return
		case <-s.stop:
		}
		if closed(s.stop) {
			s.stopLane(session, l)
			return
		}
	}
}

// dispatch waits for a slot, and starts j in it.
func (s *subscription) dispatch(j *job) {
	s.awaitDiversions()
	select {
	case s.slots <- struct{}{}:
	default:
		select {
		case s.slots <- struct{}{}:
		case <-j.session.ctx.Done():
			return
		case <-s.stop:
			s.giveBack(j)
			return
		}
	}
	s.busy.Add(1)
	if s.ordered {
		go func() {
			defer s.freeSlot()
			s.handleInOrder(j)
		}()
	} else {
		s.try(j, s.settle)
	}
}

func (s *subscription) freeSlot() {
	<-s.slots
	s.busy.Done()
}

// stopLane gives back a suspect that arrives during shutdown.
func (s *subscription) stopLane(session *session, l lane) {
	if l.kind != suspectLane {
		return
	}
	ctx, cancel := context.WithTimeout(s.handlers, abandonAfter)
	defer cancel()
	defer context.AfterFunc(ctx, session.conn.Abort)()
	if session.ch.Cancel(l.queue, false) == nil {
		for delivery := range l.deliveries {
			if j := s.newJob(session, l.kind, delivery); !s.divert(j) {
				s.giveBack(j)
			}
		}
	}
}

// sleep reports whether d passed before either channel closed.
func sleep(d time.Duration, stop, other <-chan struct{}) bool {
	select {
	case <-time.After(d):
		return true
	case <-stop:
	case <-other:
	}
	return false
}

func closed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}
