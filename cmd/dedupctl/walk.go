package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"sync"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/schollz/progressbar/v3"

	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
)

const (
	// A step takes this many messages, or as many of the largest so far as fit.
	walkMessages = 100
	walkBytes    = 16 << 20
	// walkIdle is how long a counted message is waited for; another reader may have it.
	walkIdle = 3 * time.Second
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

// walk visits each message that is in q's dead queue, once. Those for which
// visit returns true go back to q; the rest stay parked, in the same order.
//
// AMQP has no way to look without taking, and handing a message back spends a
// quorum queue's delivery limit. So each is copied, to q or to the end of the
// dead queue, and acked once the copy is confirmed. Being killed in between
// leaves a message in two places, and never in none.
func (a *app) walk(q rabbit.Queues, progress bool, visit func(*amqp.Delivery) (replay bool)) error {
	if len(q.Dead()) > rabbit.MaxName {
		return exit(exitUsage, "the queue's name is too long")
	}
	dialer, err := a.dialer()
	if err != nil {
		return err
	}
	conn, err := dialer.Dial(a.ctx)
	if err != nil {
		return err
	}
	defer conn.Shut()
	w := &walker{Queues: q, conn: conn, sender: rabbit.NewSender(dialer, 2*serverTimeout), visit: visit}
	defer w.sender.Close(0)

	return conn.WithChannel(context.Background(), func(ch *amqp.Channel) error {
		total, err := w.prepare(ch)
		if err != nil || total == 0 {
			return err
		}
		bar := progressbar.NewOptions(total, progressbar.OptionSetWriter(a.log), progressbar.OptionShowCount(),
			progressbar.OptionSetVisibility(progress && !a.JSON), progressbar.OptionThrottle(100*time.Millisecond), progressbar.OptionClearOnFinish())
		defer bar.Close()
		for done := 0; done < total; {
			if a.ctx.Err() != nil {
				return fmt.Errorf("interrupted after %d of %d messages; none is lost", done, total)
			}
			n, err := w.step(ch, min(total-done, done+1, walkMessages, 1+walkBytes/(1+w.largest)))
			if err != nil || n == 0 {
				return err
			}
			done += n
			_ = bar.Add(n)
		}
		return nil
	})
}

type walker struct {
	rabbit.Queues
	conn    *rabbit.Conn
	sender  *rabbit.Sender
	visit   func(*amqp.Delivery) bool
	largest int
}

// prepare counts the messages, and takes none unless copies can be made.
func (w *walker) prepare(ch *amqp.Channel) (int, error) {
	defer time.AfterFunc(4*serverTimeout, w.conn.Abort).Stop()
	dead, err := ch.QueueDeclarePassive(w.Dead(), true, false, false, false, nil)
	if rabbit.HasCode(err, amqp.NotFound) {
		return 0, exit(exitNo, "there is no queue %s; give the name of the queue that is consumed", w.Dead())
	} else if err != nil {
		return 0, err
	}
	if err := w.sender.Probe(); err != nil {
		return 0, fmt.Errorf("looking needs to publish, with write permission on amq.default: %w", err)
	}
	return dead.Messages, nil
}

// step moves up to most messages, and returns how many it found.
func (w *walker) step(ch *amqp.Channel, most int) (int, error) {
	defer time.AfterFunc(8*serverTimeout, w.conn.Abort).Stop()
	taken, err := w.take(ch, most)
	if err != nil {
		return 0, err
	}
	copies := make([]*rabbit.Outgoing, len(taken))
	for i, d := range taken {
		copies[i] = rabbit.BareCopy(d, w.Dead())
		if w.visit(d) {
			copies[i] = rabbit.FreshCopy(d, string(w.Queues))
		}
		w.largest = max(w.largest, len(d.Body))
	}

	_, err = w.sender.Send(copies...)
	for i, out := range copies {
		// One that its queue would not take is parked again, not handed back.
		if !out.Sent && out.Key != w.Dead() {
			out = rabbit.BareCopy(taken[i], w.Dead())
			_, _ = w.sender.Send(out)
			copies[i] = out
		}
	}
	err = errors.Join(err, ackSent(taken, copies))
	if err != nil {
		return 0, fmt.Errorf("stopped, with no message lost: %w", err)
	}
	return len(taken), nil
}

// take takes up to most messages, and no more. It subscribes for them, as acks
// for basic.get cannot be gathered on a quorum queue.
func (w *walker) take(ch *amqp.Channel, most int) (taken []*amqp.Delivery, err error) {
	if err := ch.Qos(most, 0, false); err != nil {
		return nil, err
	}
	tag := "dedupctl-" + rand.Text()
	deliveries, err := ch.Consume(w.Dead(), tag, false, false, false, false, nil)
	if err != nil {
		return nil, err
	}
	cancel := sync.OnceValue(func() error { return ch.Cancel(tag, false) })
	idle := time.AfterFunc(walkIdle, func() { _ = cancel() })
	defer idle.Stop()
	for d := range deliveries {
		idle.Reset(walkIdle)
		taken = append(taken, &d)
		if len(taken) == most {
			_ = cancel()
		}
	}
	return taken, cancel()
}

// ackSent acks each message whose copy was sent. An unbroken run takes one ack,
// as a quorum queue can drop a burst of them when the channel closes.
func ackSent(taken []*amqp.Delivery, copies []*rabbit.Outgoing) (err error) {
	run := 0
	for run < len(copies) && copies[run].Sent {
		run++
	}
	for i := max(run-1, 0); i < len(copies); i++ {
		if copies[i].Sent {
			err = errors.Join(err, taken[i].Ack(i < run))
		}
	}
	return err
}
