package main

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"sync"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
)

// AMQP has no way to look without taking. Handing a message back spends a quorum
// queue's delivery limit, which a policy can lower unseen, and at the limit the
// message is dropped. So a command goes round the dead queue in laps: it copies each
// message to the end, and acks it once the copy is confirmed. Being killed in between
// leaves a step's messages in two places, and never in none.

// A step takes this many messages, or as many of the largest so far as fit.
const (
	stepMessages = 250
	stepBytes    = 16 << 20
)

var errDeadQueueFull = errors.New("the dead queue takes no copies, so raise its length limit")

// parked is a parked message in hand.
type parked struct {
	rabbit.Parked
	delivery amqp.Delivery
	putBack  *rabbit.Outgoing
	removed  bool // It has been replayed or is to be deleted, and is not put back.
}

func (m *parked) id() string { return rabbit.IDOf(&m.Message) }

// look is for a command that only visits each parked message once.
func (a *app) look(q rabbit.Queues, visit func(*parked)) error {
	r, err := a.openDead(q)
	if err != nil {
		return err
	}
	defer r.close()
	return r.visitEach(func(m *parked) error {
		visit(m)
		return nil
	})
}

// visitEach visits each parked message once. It holds none meanwhile, so visit may block.
func (r *reader) visitEach(visit func(*parked) error) error {
	if err := r.lock(); err != nil {
		return err
	}
	r.name = rand.Text()[:12]
	repeated, secondLap := false, false
	visitUnseen := func(messages []*parked) error {
		for _, m := range messages {
			repeated = repeated || m.SeenBy == r.name
			// A message with no room for a reader's name cannot say that it was seen.
			if m.SeenBy == r.name || secondLap && !rabbit.NamesReader(m.putBack) {
				continue
			}
			if err := visit(m); err != nil {
				return err
			}
		}
		return nil
	}
	first := &lap{reader: r, afterStep: visitUnseen}
	if err := first.run(); err != nil {
		return err
	}
	state, err := inspectQueue(r.conn, r.Dead())
	if err != nil || !repeated && state.Messages == first.total {
		return err
	}
	// Somebody has added or moved a message, which now lies among those that were seen.
	secondLap = true
	return (&lap{reader: r, afterStep: visitUnseen}).run()
}

// lap is one trip round the dead queue. It takes as many messages as the queue had
// at its start, so it ends however many are parked meanwhile.
type lap struct {
	*reader
	// inStep may mark messages as removed, and afterStep sees them once they have
	// been settled. Either may be nil.
	inStep, afterStep func([]*parked) error
	maxStep           int // zero for stepMessages

	ch    *amqp.Channel
	total int
	held  int // Messages that could not be copied stay in hand until the lap ends.
}

func (l *lap) run() error {
	if err := l.goRound(); err != nil {
		return fmt.Errorf("stopped, with no message lost: %w", cmp.Or(l.whyClosed(), err))
	}
	return nil
}

func (l *lap) goRound() error {
	if err := l.inTime(func() (err error) {
		l.ch, err = l.conn.Channel()
		return err
	}); err != nil {
		return err
	}
	defer l.handBack()
	known, err := l.poll(4*serverTimeout, l.count)
	if !known && err == nil {
		err = errors.New("the broker does not say how many messages there are")
	}
	if err != nil || l.total == 0 {
		return err
	}
	bar := l.app.progress(!l.noBar, l.total)
	defer bar.Close()

	if l.maxStep == 0 {
		l.maxStep = stepMessages
	}
	for done := 0; done < l.total; {
		if l.app.ctx.Err() != nil {
			return errInterrupted
		}
		// A command's first steps are small, as nothing is known yet of the messages' size.
		messages, err := l.step(min(l.total-done, l.taken+1, l.maxStep, 1+stepBytes/(1+l.largest)))
		if err == nil && l.afterStep != nil {
			err = l.afterStep(messages)
		}
		if err != nil || len(messages) == 0 {
			return err
		}
		done += len(messages)
		_ = bar.Add(len(messages))
	}
	return nil
}

// handBack closes the channel, and waits until the queue counts the messages that were
// still in hand. Otherwise the next lap would be too short.
func (l *lap) handBack() {
	if l.held == 0 {
		l.conn.CloseChannel(l.ch)
		return
	}
	before, _ := inspectQueue(l.conn, l.Dead())
	l.conn.CloseChannel(l.ch)
	_, _ = l.poll(readerPatience, func() (bool, error) {
		state, err := inspectQueue(l.conn, l.Dead())
		return state.Messages >= before.Messages+l.held, err
	})
}

// count reports whether it has found out how many messages the lap must take. A quorum
// queue gives a count of zero also while its leader is slow or away, so that is checked
// by asking for a message.
func (l *lap) count() (known bool, err error) {
	state, err := inspectQueue(l.conn, l.Dead())
	l.total = state.Messages
	if err != nil || l.total > 0 {
		return true, err
	}
	err = l.inTime(func() error {
		d, found, err := l.ch.Get(l.Dead(), false)
		known = !found
		if err != nil || !found {
			return err
		}
		head := []*parked{l.inHand(d, "")}
		return errors.Join(l.putBack(head), l.ack(head))
	})
	return known, err
}

// inHand reads a delivery, and prepares its copy, which names seenBy as its reader.
func (l *lap) inHand(d amqp.Delivery, seenBy string) *parked {
	m := &parked{Parked: l.ReadParked(d), delivery: d}
	m.putBack, m.Stamp = l.PutBack(&d, seenBy, l.conn.FrameSize())
	l.taken++
	l.largest = max(l.largest, len(d.Body))
	return m
}

// step takes up to most messages, and settles them. It subscribes for them, as acks
// for basic.get cannot be gathered on a quorum queue. It stays subscribed until it
// acks, which tells a consumer's upkeep to leave the queue alone.
func (l *lap) step(most int) (messages []*parked, err error) {
	tag := "dedupctl-" + rand.Text()
	unsubscribe := sync.OnceValue(func() error { return l.ch.Cancel(tag, false) })
	if err := l.inTime(func() error {
		messages, err = l.take(most, tag, unsubscribe)
		return err
	}); err != nil {
		return nil, err
	}
	var stepErr error
	if l.inStep != nil {
		stepErr = l.inStep(messages)
	}
	putErr := l.putBack(messages)
	ackErr := l.inTime(func() error {
		if err := unsubscribe(); err != nil {
			return err
		}
		return l.ack(messages)
	})
	return messages, errors.Join(stepErr, putErr, ackErr)
}

func (l *lap) take(most int, tag string, unsubscribe func() error) (messages []*parked, err error) {
	if err := l.ch.Qos(most, 0, false); err != nil {
		return nil, err
	}
	deliveries, err := l.ch.Consume(l.Dead(), tag, false, false, false, false, nil)
	if err != nil {
		return nil, err
	}
	idle := time.AfterFunc(readerPatience, func() { _ = unsubscribe() })
	defer idle.Stop()
	for d := range deliveries {
		idle.Reset(readerPatience)
		messages = append(messages, l.inHand(d, l.name))
		if len(messages) == most {
			return messages, nil
		}
	}
	if err := unsubscribe(); err != nil || len(messages) > 0 {
		return messages, err
	}
	// Silence ends a lap only if somebody else has taken the rest.
	state, err := l.ch.QueueDeclarePassive(l.Dead(), true, false, false, false, nil)
	if err == nil && state.Messages > 0 && state.Consumers == 0 {
		err = fmt.Errorf("the broker has delivered nothing for %v", readerPatience)
	}
	return nil, err
}

// putBack copies the messages that stay to the end of the dead queue, oldest first.
func (l *lap) putBack(messages []*parked) error {
	var copies []*rabbit.Outgoing
	for _, m := range inOrder(messages) {
		// One that cannot be published again must not stop the others.
		if !m.removed && m.putBack.Fit(l.conn.FrameSize()) == nil {
			copies = append(copies, m.putBack)
		}
	}
	_, err := l.sender.Send(copies...)
	if errors.Is(err, rabbit.ErrRefused) {
		return fmt.Errorf("%w: %w", errDeadQueueFull, err)
	}
	return err
}

// ack acks each message that was removed or put back. An unbroken run takes one
// ack, as a quorum queue can drop a burst of them when the channel closes.
func (l *lap) ack(messages []*parked) error {
	settled := func(m *parked) bool { return m.removed || m.putBack.Sent }
	run := 0
	for l.held == 0 && run < len(messages) && settled(messages[run]) {
		run++
	}
	for i := max(run-1, 0); i < len(messages); i++ {
		if !settled(messages[i]) {
			l.held++
		} else if err := messages[i].delivery.Ack(i < run); err != nil {
			return err
		}
	}
	// The reply shows that the broker has read the acks.
	return l.ch.Qos(1, 0, false)
}
