package consumer

import (
	"errors"
	"sync"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
)

const (
	// renewTokenEvery keeps the token well within any consumer timeout.
	renewTokenEvery = 5 * time.Second
	// tokenLostAfter is how long a token that was handed back may stay away.
	tokenLostAfter = 15 * time.Second
	// firstTokenWithin is how long the start waits to learn that this replica is the chosen one.
	firstTokenWithin = 2 * time.Second
)

var errDeposed = errors.New("the broker has made another replica the active one, as after a split of the cluster")

// election chooses one replica. All of them consume a queue with a single active
// consumer, so the broker chooses, also when one of its nodes dies. AMQP does not tell a
// consumer that it is active, so the queue holds a token, which only that one gets.
//
// The token stays unacked and passes to the next replica. That needs no publishing,
// which a broker that is short of memory would block. Nobody can see whether it still
// exists, so replicas without it send a spare now and then, and its holder drops those.
type election struct {
	*link
	ch      *amqp.Channel
	won     chan struct{} // closed at the first token
	closing atomic.Bool
	sending atomic.Bool
	sent    time.Time

	mu    sync.Mutex
	token uint64    // its delivery tag; zero unless it is here
	since time.Time // when it came, or was handed back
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
	if err != nil || before.Consumers > 0 {
		return e, err
	}
	if before.Messages == 0 {
		e.sendSpare()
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

// elected reports whether this replica is the chosen one. It must be called often.
func (e *election) elected() (bool, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	won, age := !e.since.IsZero(), time.Since(e.since)
	switch {
	case e.token != 0 && age >= renewTokenEvery:
		token := e.token
		e.token = 0
		e.since = time.Now()
		return true, e.ch.Nack(token, false, true)
	case e.token != 0:
	case won && age >= tokenLostAfter:
		return false, errDeposed
	case age >= time.Second && time.Since(e.sent) >= renewTokenEvery:
		e.sendSpare()
	}
	return won, nil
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
