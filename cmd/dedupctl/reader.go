package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
)

// readerPatience is how long a command waits for a message that somebody else may hold.
const readerPatience = 3 * time.Second

var (
	errInterrupted    = errors.New("interrupted")
	errConnectionLost = errors.New("the connection to the broker was lost")
)

func (a *app) dialer() (*rabbit.Dialer, error) {
	if a.AMQP == "" {
		return nil, exit(exitUsage, "this command needs --amqp or DEDUP_AMQP")
	}
	dialer, err := rabbit.NewDialer(rabbit.Endpoint{URL: a.AMQP})
	if err != nil {
		return nil, exit(exitUsage, "--amqp: %v", err)
	}
	return dialer, nil
}

// reader is one command's access to a dead queue.
type reader struct {
	rabbit.Queues
	app    *app
	conn   *rabbit.Conn
	sender *rabbit.Sender
	name   string        // what it notes on the messages that it has seen
	turn   *amqp.Channel // set while it has the lock
	noBar  bool
	closed <-chan *amqp.Error

	taken   int // the messages that it has had in hand
	largest int // the size of their largest body
}

// openDead connects, and makes sure that the dead queue exists and takes copies.
func (a *app) openDead(q rabbit.Queues) (*reader, error) {
	if len(q.Dead()) > rabbit.MaxName {
		return nil, exit(exitUsage, "the queue's name is too long")
	}
	dialer, err := a.dialer()
	if err != nil {
		return nil, err
	}
	conn, err := dialer.Dial(a.ctx)
	if err != nil {
		return nil, err
	}
	r := &reader{Queues: q, app: a, conn: conn, sender: rabbit.NewSender(dialer, 2*serverTimeout)}
	r.closed = conn.NotifyClose(make(chan *amqp.Error, 1))
	if err := r.checkAccess(); err != nil {
		r.close()
		return nil, err
	}
	return r, nil
}

func (r *reader) checkAccess() error {
	_, err := inspectQueue(r.conn, r.Dead())
	if rabbit.HasCode(err, amqp.NotFound) {
		return exit(exitNo, "there is no queue %s; give the name of the queue that is consumed", r.Dead())
	} else if err != nil {
		return err
	}
	if err := r.sender.Probe(); err != nil {
		return fmt.Errorf("looking needs to publish, with write permission on amq.default: %w", err)
	}
	return nil
}

func (r *reader) close() {
	r.sender.Close(0)
	r.conn.Shut()
}

// whyClosed returns why the connection has closed, if it has. The calls that fail
// afterwards say only that it is not open.
func (r *reader) whyClosed() error {
	if !r.conn.IsClosed() {
		return nil
	}
	cause := <-r.closed
	switch {
	case cause == nil:
		return nil
	case cause.Reason == amqp.ErrFrameTooLarge.Error():
		return fmt.Errorf("the broker has grown a message's headers past its limit of %d bytes; raise frame_max, as docs/dead-letters.md shows", r.conn.FrameSize())
	}
	return fmt.Errorf("%w: %w", errConnectionLost, cause)
}

// inTime gives up on a broker that hangs.
func (r *reader) inTime(fn func() error) error {
	defer time.AfterFunc(8*serverTimeout, r.conn.Abort).Stop()
	return fn()
}

// request runs fn on a channel of its own, and gives up on a broker that hangs.
func request(conn *rabbit.Conn, fn func(*amqp.Channel) error) error {
	ctx, cancel := context.WithTimeout(context.Background(), 4*serverTimeout)
	defer cancel()
	return conn.WithChannel(ctx, fn)
}

func inspectQueue(conn *rabbit.Conn, name string) (state amqp.Queue, err error) {
	err = request(conn, func(ch *amqp.Channel) error {
		state, err = ch.QueueDeclarePassive(name, true, false, false, false, nil)
		return err
	})
	return state, err
}

// poll reports whether condition came true within patience.
func (r *reader) poll(patience time.Duration, condition func() (bool, error)) (bool, error) {
	deadline, pauses := time.Now().Add(patience), rabbit.NewBackOff()
	for {
		met, err := condition()
		if met || err != nil || time.Now().After(deadline) {
			return met, err
		}
		select {
		case <-time.After(pauses.NextBackOff()):
		case <-r.app.ctx.Done():
			return false, errInterrupted
		}
	}
}
