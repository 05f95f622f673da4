package consumer

import (
	"context"
	"errors"
	"reflect"
	"sync"

	"github.com/ThreeDotsLabs/watermill/message"
)

// ErrClosed means that the Subscriber has been closed.
var ErrClosed = errors.New("consumer: the subscriber is closed")

// Subscriber is the Consumer's transport as a message.Subscriber, for a router
// of your own. A nacked message is retried after the delays and then parked.
// It does not deduplicate: add the Guard's middleware to the router.
type Subscriber struct {
	broker  *broker
	closing context.Context
	close   context.CancelFunc
	mayCopy func() error

	mu      sync.Mutex
	running sync.WaitGroup
}

// NewSubscriber checks config, which must leave out the Guard and middleware.
func NewSubscriber(config Config) (*Subscriber, error) {
	if config.Guard != nil || !reflect.ValueOf(config.Dedup).IsZero() || len(config.Middleware)+len(config.OuterMiddleware) > 0 {
		return nil, errors.New("consumer: a Subscriber runs no Guard or middleware; add them to your router")
	}
	b, err := newBroker(config)
	if err != nil {
		return nil, err
	}
	s := &Subscriber{broker: b, mayCopy: sync.OnceValue(b.checkMayCopy)}
	s.closing, s.close = context.WithCancel(context.Background())
	return s, nil
}

// Subscribe consumes the queue named topic. When ctx ends or the Subscriber is
// closed, it waits for the messages it has handed out, and closes the channel.
func (s *Subscriber) Subscribe(ctx context.Context, topic string) (<-chan *message.Message, error) {
	s.mu.Lock()
	if s.closing.Err() != nil {
		s.mu.Unlock()
		return nil, ErrClosed
	}
	s.running.Add(1)
	s.mu.Unlock()

	ctx, cancel := context.WithCancel(ctx)
	unlink := context.AfterFunc(s.closing, cancel)
	finish := func() {
		unlink()
		cancel()
		s.running.Done()
	}
	subs, err := s.broker.subscribe(ctx, []Queue{{Name: topic}}, s.mayCopy)
	if err != nil {
		finish()
		return nil, err
	}
	go func() {
		defer finish()
		if err := subs[0].run(ctx); err != nil {
			subs[0].log.Warn("consumer: unacked messages went back to the broker", "error", err)
		}
	}()
	return subs[0].out, nil
}

// SubscribeInitialize declares what Subscribe would, without consuming.
func (s *Subscriber) SubscribeInitialize(topic string) error {
	if s.closing.Err() != nil {
		return ErrClosed
	}
	sub, err := s.broker.connect(s.closing, Queue{Name: topic})
	if err == nil {
		sub.first.close()
	}
	return err
}

// Close ends every subscription, waiting at most Config.DrainTimeout and a few
// seconds for messages that are out.
func (s *Subscriber) Close() error {
	s.mu.Lock()
	s.close()
	s.mu.Unlock()
	s.running.Wait()
	s.broker.sender.Close(0)
	return nil
}
