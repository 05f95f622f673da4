package main

import (
	"fmt"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
)

// Two commands that read at once would each miss what the other holds, so they take
// turns. The turn belongs to the only consumer of an empty quorum queue. The broker
// ends it when the command is killed, and also when the command's node dies, which an
// exclusive queue would outlast.

const (
	// lockPatience is how long a command waits for another to finish.
	lockPatience = 2 * time.Minute
	// lockLife is how long the queue outlives the last command.
	lockLife = time.Minute
)

// lock waits for this command's turn.
func (r *reader) lock() error {
	if r.turn != nil {
		return nil
	}
	free, err := r.poll(time.Second, r.tryLock)
	if !free && err == nil {
		fmt.Fprintf(r.app.log, "dedupctl: waiting for another command that is reading %s\n", escape(r.Dead()))
		free, err = r.poll(lockPatience, r.tryLock)
	}
	if err != nil {
		return fmt.Errorf("take a turn on %s: %w", r.Lock(), err)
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

// tryLock reports whether the command may go on. One that may not use the
// lock goes on without it, which can miss messages but loses none.
func (r *reader) tryLock() (free bool, err error) {
	if len(r.Lock()) > rabbit.MaxName {
		return true, nil
	}
	err = r.inTime(func() (err error) {
		r.turn, err = r.conn.Channel()
		if err == nil {
			free, err = subscribeAlone(r.turn, r.Lock())
		}
		return err
	})
	if !free {
		r.unlock()
	}
	switch {
	case rabbit.HasCode(err, amqp.NotFound): // It has just expired.
		return false, nil
	case rabbit.HasCode(err, amqp.AccessRefused, amqp.PreconditionFailed):
		return true, nil
	}
	return free, err
}

// subscribeAlone reports whether ch has become the only consumer of queue. Of two
// that subscribe at once, at least one sees the other.
func subscribeAlone(ch *amqp.Channel, queue string) (bool, error) {
	state, err := ch.QueueDeclare(queue, true, false, false, false, amqp.Table{"x-queue-type": "quorum", "x-expires": lockLife.Milliseconds()})
	if err != nil || state.Consumers > 0 {
		return false, err
	}
	if _, err := ch.Consume(queue, "dedupctl", false, false, false, false, nil); err != nil {
		return false, err
	}
	state, err = ch.QueueDeclarePassive(queue, true, false, false, false, nil)
	return state.Consumers == 1, err
}

func (r *reader) unlock() {
	if r.turn != nil {
		r.conn.CloseChannel(r.turn)
		r.turn = nil
	}
}
