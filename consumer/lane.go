package consumer

import (
	"fmt"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/watermilldedup/watermill-dedup/internal/policy"
)

// lane is one queue that a session consumes: the main one, a partition, the due one
// or the suspects'. Only the session's goroutine changes its consumers.
type lane struct {
	session *session
	source  policy.Source
	queue   declaration
	// inPlace is set if the lane's order is kept. It then has one consumer of a fixed
	// width. A quorum queue takes back the messages of each consumer in turn, and puts
	// them behind any that came back earlier and have not been taken again.
	inPlace   bool
	consumers []*brokerConsumer
	backlog   int // messages that were ready when it opened

	delivered   atomic.Int64
	headCleared atomic.Bool // a delivery has come that needed no securing

	mu       sync.Mutex
	window   window
	mayWiden bool // whether the session needs to hear of demand
}

// brokerConsumer is one basic.consume.
type brokerConsumer struct {
	tag       string
	prefetch  int
	cancelled atomic.Bool // by us
	active    atomic.Bool // it has had a delivery
}

// adjust opens the lane, or gives it the width that d calls for.
func (l *lane) adjust(d demand) error {
	if l.inPlace {
		return l.setConsumers([]int{l.window.base})
	}
	now := time.Now()
	l.mu.Lock()
	want := l.window.wanted(d)
	width := l.window.next(want, now)
	l.window.setWidth(width, now)
	l.mayWiden = width < l.window.wider() && l.window.wider() <= want
	prefetches := l.window.prefetches()
	l.mu.Unlock()
	return l.setConsumers(prefetches)
}

// close stops deliveries. Those on their way still arrive.
func (l *lane) close() error {
	l.mu.Lock()
	l.window.setWidth(0, time.Now())
	l.mu.Unlock()
	return l.setConsumers(nil)
}

func (l *lane) open() bool { return len(l.consumers) > 0 }

func (l *lane) width() (width int) {
	for _, c := range l.consumers {
		width += c.prefetch
	}
	return width
}

// setConsumers adds before it cancels, as an auto-delete queue goes with its
// last consumer.
func (l *lane) setConsumers(prefetches []int) error {
	kept := 0
	for kept < min(len(prefetches), len(l.consumers)) && l.consumers[kept].prefetch == prefetches[kept] {
		kept++
	}
	surplus := l.consumers[kept:]
	l.consumers = l.consumers[:kept:kept]
	for _, c := range surplus {
		c.cancelled.Store(true)
	}
	for _, prefetch := range prefetches[kept:] {
		if err := l.addConsumer(prefetch); err != nil {
			return fmt.Errorf("consume from %q: %w", l.queue.name, err)
		}
	}
	for _, c := range surplus {
		if err := l.session.request(func(ch *amqp.Channel) error { return ch.Cancel(c.tag, false) }); err != nil {
			return err
		}
	}
	return nil
}

func (l *lane) addConsumer(prefetch int) error {
	s := l.session
	s.tags++
	c := &brokerConsumer{tag: "dedup-" + strconv.Itoa(s.tags), prefetch: prefetch}
	return s.request(func(ch *amqp.Channel) error {
		if err := ch.Qos(prefetch, 0, false); err != nil {
			return err
		}
		deliveries, err := ch.Consume(l.queue.name, c.tag, false, false, false, false, nil)
		if err != nil {
			return err
		}
		l.consumers = append(l.consumers, c)
		s.intakes.Add(1)
		s.sub.sessions.Go(func() { l.receive(c, deliveries) })
		return nil
	})
}

// receive never waits for a handler, so that nothing piles up unseen in the
// client's own buffer.
func (l *lane) receive(c *brokerConsumer, deliveries <-chan amqp.Delivery) {
	s := l.session
	defer s.intakes.Add(-1)
	for delivery := range deliveries {
		c.active.Store(true)
		j := s.sub.newJob(l, delivery)
		if l.take(j, c) {
			s.sub.admit(j)
		} else {
			j.shed()
		}
		l.delivered.Add(1)
	}
	if !c.cancelled.Load() {
		s.consumerEnded()
	}
}

// take counts j as in hand, and reports whether there is room for it.
func (l *lane) take(j *job, c *brokerConsumer) bool {
	sub := l.session.sub
	bytes, room := int(sub.bytes[l.source].Add(int64(j.size))), sub.roomFor(l.source)
	l.mu.Lock()
	defer l.mu.Unlock()
	w := &l.window
	w.receive(j.size)
	if l.mayWiden && (w.inHand == w.width || w.received == 2*w.width) {
		l.session.wake()
	}
	if bytes <= room || bytes == j.size || l.inPlace {
		return true
	}
	tooWide := w.overflow(j.size, room)
	return (!tooWide && !c.cancelled.Load()) || !j.mayShed()
}

// leave undoes take.
func (l *lane) leave() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.window.inHand--
}

// roomFor returns the bytes that the deliveries from one source may fill. Each of
// the main and the due queue can count on half, and use what the other does not.
func (s *subscription) roomFor(source policy.Source) int {
	other := policy.FromMain
	if source == policy.FromMain {
		other = policy.FromDue
	}
	return s.config.PrefetchBytes - min(int(s.bytes[other].Load()), s.config.PrefetchBytes/2)
}
