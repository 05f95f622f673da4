package consumer

import (
	"context"
	"errors"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
)

// lifetime is the two ends of a link or a session.
type lifetime struct {
	alive    context.Context // ends once the broker has every delivery back
	stopping context.Context // ends with alive, or at a pause, a hand-over or shutdown
	kill     context.CancelCauseFunc
	stop     context.CancelFunc
}

func newLifetime(alive, stopping context.Context) *lifetime {
	l := &lifetime{}
	l.alive, l.kill = context.WithCancelCause(alive)
	l.stopping, l.stop = context.WithCancel(stopping)
	return l
}

// end ends both. The cause is nil for an end that we chose.
func (l *lifetime) end(cause error) {
	l.kill(cause)
	l.stop()
}

// stopped may be true a moment before stopping ends.
func (l *lifetime) stopped() bool { return l.alive.Err() != nil || l.stopping.Err() != nil }

// link is a subscription's use of one connection. It has one session, or for an
// ordered queue whichever sessions its replica is entitled to.
type link struct {
	*lifetime
	sub     *subscription
	conn    *rabbit.Conn
	resumed bool // this process has had a link before
	// leftPartitions is how many partitions a queue that is not ordered has from when it was.
	leftPartitions int
}

// serve returns once the link has stopped and its sessions have closed.
func (l *link) serve() {
	// A request to a broker that hangs must not outlast shutdown.
	defer context.AfterFunc(l.sub.abandoned, func() { time.AfterFunc(abandonAfter, l.conn.Abort) })()
	defer l.conn.Shut()
	if l.sub.elects {
		l.end(newReplica(l).serve())
	} else {
		l.end(l.serveQueue())
	}
}

func (l *link) serveQueue() (err error) {
	if !l.sub.ordered {
		l.leftPartitions, err = l.sub.countPartitions(l.stopping, l.conn)
		if err != nil {
			return err
		}
	}
	session, err := l.start(l.sub.main)
	if err != nil {
		return err
	}
	l.reportUp()
	<-session.done
	return nil
}

// start opens a session on queue, and serves it in the background.
func (l *link) start(queue declaration) (*session, error) {
	session, err := l.newSession(queue)
	if err != nil {
		return nil, err
	}
	if err := session.open(); err != nil {
		session.end(err)
	}
	l.sub.sessions.Go(func() {
		defer close(session.done)
		session.serve()
	})
	return session, nil
}

// reportUp tells the subscription that the link works, unless it has stopped already.
func (l *link) reportUp() {
	if l.stopping.Err() != nil {
		return
	}
	if l.resumed && !errors.Is(l.sub.health.broker(), errResuming) {
		l.sub.log.Info("consumer: connected to RabbitMQ again")
	}
	l.sub.health.setBroker(nil)
	l.sub.reportStart(nil)
}

func (l *link) channel() (*amqp.Channel, error) {
	defer time.AfterFunc(setUpTimeout, l.conn.Abort).Stop()
	return l.conn.Channel()
}

// request makes a request on ch, and drops the connection if there is no answer.
func (l *link) request(ch *amqp.Channel, fn func(*amqp.Channel) error) error {
	defer time.AfterFunc(setUpTimeout, l.conn.Abort).Stop()
	return fn(ch)
}

func (l *link) inspect(ch *amqp.Channel, queue string) (state amqp.Queue, err error) {
	err = l.request(ch, func(ch *amqp.Channel) error {
		state, err = ch.QueueDeclarePassive(queue, true, false, false, false, nil)
		return err
	})
	return state, err
}
