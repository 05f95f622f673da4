package consumer

import (
	"errors"
	"sync"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/watermilldedup/watermill-dedup/internal/clock"
	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
)

const (
	// The holder of the token proves that it is still the chosen one by getting a token
	// again. It sends a spare, or hands its own back if the broker does not take that. So the
	// token also stays well within any consumer timeout.
	spareAfter    = 2 * time.Second
	handBackAfter = 5 * time.Second
	deposedAfter  = 10 * time.Second
	// firstTokenWithin is how long the start waits to learn that this replica is the chosen one.
	firstTokenWithin = 2 * time.Second
)

var errDeposed = errors.New("the token of the active replica did not come back; the broker may have chosen another, or a policy dropped it")

// election chooses one replica. All of them consume a queue with a single active
// consumer, so the broker chooses, also when one of its nodes dies. AMQP does not tell a
// consumer that it is active, so the queue holds a token, which only that one gets.
//
// The token stays unacked and passes to the next replica. That needs no publishing,
// which a broker that is short of memory would block. Nobody can see whether it still
// exists, so every replica sends a spare now and then, and its holder keeps the latest.
type election struct {
	*link
	ch      *amqp.Channel
	won     chan struct{} // closed at the first token
	closing atomic.Bool
	sending atomic.Bool
	sent    time.Time

	mu    sync.Mutex
	token uint64    // its delivery tag; zero unless it is here
	since time.Time // when the latest came
}

// enterElection returns once it is likely known whether this replica has won.
func (l *link) enterElection() (*election, error) {
	ch, err := l.channel()
	if err != nil {
		return nil, err
	}
	e := &election{link: l, ch: ch, won: make(chan struct{})}
	before, err := l.inspect(ch, l.sub.Active())
	if err == nil {
		err = l.request(ch, e.consume)
	}
	if err != nil {
		return nil, err
	}
	if before.Consumers+before.Messages > 0 {
		e.sent = time.Now() // There is probably a token.
	}
	l.sub.sessions.Go(e.watch)
	if before.Consumers > 0 {
		return e, nil
	}
	select {
	case <-e.won:
	case <-l.stopping.Done():
	case <-time.After(firstTokenWithin):
	}
	return e, nil
}

func (e *election) consume(ch *amqp.Channel) error {
	if err := ch.Qos(2, 0, false); err != nil { // The token, and a spare.
		return err
	}
	tokens, err := ch.Consume(e.sub.Active(), "dedup-election", false, false, false, false, nil)
	if err != nil {
		return err
	}
	e.sub.sessions.Go(func() {
		win := sync.OnceFunc(func() { close(e.won) })
		for token := range tokens {
			e.keep(token.DeliveryTag)
			win()
		}
		if !e.closing.Load() {
			e.end(errCancelled)
		}
	})
	return nil
}

// keep holds a new token in place of the last.
func (e *election) keep(token uint64) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.token != 0 {
		_ = e.ch.Ack(e.token, false) // It fails only once the channel is closed, which ends the link.
	}
	e.token = token
	e.since = time.Now()
}

// elected reports whether this replica is the chosen one. If that ends, so does its link.
func (e *election) elected() bool {
	select {
	case <-e.won:
		return true
	default:
		return false
	}
}

func (e *election) watch() {
	for again := true; again && !e.closing.Load(); again = clock.Sleep(e.alive, roundEvery) {
		if err := e.check(); err != nil {
			e.end(err)
		}
	}
}

func (e *election) check() error {
	e.mu.Lock()
	defer e.mu.Unlock()
	switch age := time.Since(e.since); {
	case e.elected() && age >= deposedAfter:
		return errDeposed
	case e.token != 0 && age >= handBackAfter:
		_ = e.ch.Nack(e.token, false, true) // As for the ack.
		e.token = 0
	case age >= spareAfter && time.Since(e.sent) >= spareAfter:
		e.sendSpare()
	}
	return nil
}

// sendSpare does not wait. If it fails, a later call tries again.
func (e *election) sendSpare() {
	e.sent = time.Now()
	if e.sending.Swap(true) {
		return
	}
	go func() {
		defer e.sending.Store(false)
		_, _ = e.sub.copier.sender.Send(&rabbit.Outgoing{Key: e.sub.Active(), Publishing: amqp.Publishing{DeliveryMode: amqp.Persistent}})
	}()
}

// leave lets the next replica have the token.
func (e *election) leave() {
	e.closing.Store(true)
	e.conn.CloseChannel(e.ch)
}
