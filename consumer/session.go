package consumer

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
)

// setUpTimeout bounds connecting, declaring and subscribing.
const setUpTimeout = time.Minute

// session is one connection's worth of consuming. A delivery can be acked only
// in its own session; when that ends, the broker takes back all that are not.
type session struct {
	conn    *rabbit.Conn
	ch      *amqp.Channel
	closed  chan *amqp.Error
	lanes   []lane
	began   time.Time   // when it subscribed
	resumed atomic.Bool // it follows a lost session, and has yet to get a suspect
	acks    acks
	ctx     context.Context // ends with the session
	end     context.CancelCauseFunc
}

// lane is a queue that a session consumes.
type lane struct {
	kind       laneKind
	queue      string
	prefetch   int
	deliveries <-chan amqp.Delivery
}

type laneKind uint8

const (
	mainLane laneKind = iota
	dueLane
	suspectLane
)

var errCancelled = errors.New("the broker cancelled the subscription")

// openSession connects and declares. Nothing is delivered until consume.
func openSession(ctx context.Context, dialer *rabbit.Dialer, t topology) (*session, error) {
	ctx, cancel := context.WithTimeout(ctx, setUpTimeout)
	defer cancel()
	conn, err := dialer.Dial(ctx)
	if err != nil {
		return nil, err
	}
	defer context.AfterFunc(ctx, conn.Abort)()

	s := &session{conn: conn, lanes: []lane{{kind: mainLane, queue: t.name(), prefetch: t.prefetch}}}
	for _, l := range []lane{{kind: dueLane, queue: t.Due(), prefetch: t.prefetch}, {kind: suspectLane, queue: t.Suspect(), prefetch: 1}} {
		// An ordered consumer adds nothing to these, but takes what an earlier one left.
		if !t.ordered || conn.WithChannel(ctx, findQueue(l.queue)) == nil {
			s.lanes = append(s.lanes, l)
		}
	}
	if err = t.declare(ctx, conn); err == nil {
		s.ch, err = conn.Channel()
	}
	if err != nil {
		conn.Shut()
		return nil, err
	}
	s.closed = s.ch.NotifyClose(make(chan *amqp.Error, 1))
	s.ctx, s.end = context.WithCancelCause(context.Background())
	s.acks.gather = max(1, t.prefetch/8)
	s.acks.send = func(tag uint64, multiple bool) {
		_ = s.ch.Ack(tag, multiple) // fails only once the channel is closed, and the lanes see that
	}
	return s, nil
}

// consume subscribes to every lane.
func (s *session) consume(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, setUpTimeout)
	defer cancel()
	defer context.AfterFunc(ctx, s.conn.Abort)()
	for i := range s.lanes {
		l := &s.lanes[i]
		err := s.ch.Qos(l.prefetch, 0, false)
		if err == nil {
			l.deliveries, err = s.ch.Consume(l.queue, l.queue, false, false, false, false, nil)
		}
		if err != nil {
			return fmt.Errorf("consume from %q: %w", l.queue, err)
		}
	}
	s.began = time.Now()
	return nil
}

// laneClosed ends the session, with the broker's reason if it gave one.
func (s *session) laneClosed() {
	select {
	case exception := <-s.closed:
		if exception != nil {
			s.end(exception)
		}
	default:
	}
	s.end(errCancelled)
}

// close sends the acks that are due, and returns every other delivery.
func (s *session) close() {
	s.end(nil)
	s.acks.flush()
	s.conn.Shut(func() {
		// A busy quorum queue's acks wait in the channel. Cancelling passes them
		// on, where closing alone would drop them.
		for _, l := range s.lanes {
			if l.deliveries != nil {
				_ = s.ch.Cancel(l.queue, false)
			}
		}
		_ = s.ch.Close()
	})
}
