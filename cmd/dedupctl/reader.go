package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
)

const (
	// lockPatience is how long a command waits for another to finish.
	lockPatience = 2 * time.Minute
	// readerPatience is how long it waits for a message that somebody else may hold.
	readerPatience = 3 * time.Second
)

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
	name   string // what it notes on the messages that it has seen
	locked bool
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

// lock waits for this command's turn, as two that read at once would each miss
// what the other holds. The broker ends the turn of a command that is killed.
func (r *reader) lock() error {
	if r.locked {
		return nil
	}
	free, err := r.poll(time.Second, r.tryLock)
	if !free && err == nil {
		fmt.Fprintf(r.app.log, "dedupctl: waiting for another command that is reading %s\n", escape(r.Dead()))
		free, err = r.poll(lockPatience, r.tryLock)
	}
	if err != nil {
		return err
	}
	if !free {
		return exit(exitRefused, "another command is still reading %s; try again when it has ended", r.Dead())
	}
	alone, err := r.poll(readerPatience, func() (bool, error) {
		state, err := inspectQueue(r.conn, r.Dead())
		return state.Consumers == 0, err
	})
	if !alone && err == nil {
		fmt.Fprintf(r.app.log, "dedupctl: %s has another consumer; the messages that it holds will be missed\n", escape(r.Dead()))
	}
	return err
}

// tryLock reports whether the command may go on. One that cannot declare the
// lock goes on without it, which can miss messages but loses none.
func (r *reader) tryLock() (free bool, err error) {
	if len(r.Lock()) > rabbit.MaxName {
		return true, nil
	}
	err = request(r.conn, func(ch *amqp.Channel) error {
		_, err := ch.QueueDeclare(r.Lock(), false, false, true, false, amqp.Table{"x-queue-type": "classic"})
		return err
	})
	r.locked = err == nil
	if rabbit.HasCode(err, amqp.ResourceLocked) {
		return false, nil
	}
	if rabbit.HasCode(err, amqp.AccessRefused, amqp.PreconditionFailed) {
		return true, nil
	}
	return r.locked, err
}

func (r *reader) unlock() error {
	if !r.locked {
		return nil
	}
	r.locked = false
	return request(r.conn, func(ch *amqp.Channel) error {
		_, err := ch.QueueDelete(r.Lock(), false, false, false)
		return err
	})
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
