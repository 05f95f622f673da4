package consumer

import (
	"context"
	"errors"
	"maps"
	"reflect"
	"slices"
	"sync"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/watermilldedup/watermill-dedup/internal/invoke"
)

// ErrClosed means that the Subscriber has been closed.
var ErrClosed = errors.New("consumer: the subscriber is closed")

// Subscriber is the Consumer's transport as a message.Subscriber, for a router
// of your own. A nacked message is retried after the delays and then parked.
// It does not deduplicate: add the Guard's middleware to the router, or use an
// inbox. Either also brings it the handler's dedup.Verdict.
type Subscriber struct {
	broker  *broker
	closing context.Context
	close   context.CancelFunc
	mayCopy func() error

	mu      sync.Mutex
	subs    map[*subscription]struct{}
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
	s := &Subscriber{broker: b, mayCopy: sync.OnceValue(b.checkMayCopy), subs: map[*subscription]struct{}{}}
	s.closing, s.close = context.WithCancel(context.Background())
	return s, nil
}

// Subscribe consumes the queue named topic. When ctx ends or the Subscriber is
// closed, it waits for the messages it has handed out, and closes the channel.
func (s *Subscriber) Subscribe(ctx context.Context, topic string) (<-chan *message.Message, error) {
	sub, err := s.broker.newSubscription(Queue{Name: topic})
	if err != nil {
		return nil, err
	}
	out := &outlet{messages: make(chan *message.Message)}
	sub.handle = out.handle
	if !s.add(sub) {
		return nil, ErrClosed
	}

	ctx, cancel := context.WithCancel(ctx)
	unlink := context.AfterFunc(s.closing, cancel)
	finish := func() {
		unlink()
		cancel()
		out.close()
		s.remove(sub)
	}
	wait, err := s.broker.start(ctx, []*subscription{sub}, s.mayCopy)
	if err != nil {
		finish()
		return nil, err
	}
	go func() {
		defer finish()
		if err := wait(); err != nil {
			sub.log.Warn("consumer: unacked messages went back to the broker", "error", err)
		}
	}()
	return out.messages, nil
}

func (s *Subscriber) add(sub *subscription) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closing.Err() != nil {
		return false
	}
	s.subs[sub] = struct{}{}
	s.running.Add(1)
	return true
}

func (s *Subscriber) remove(sub *subscription) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.subs, sub)
	s.running.Done()
}

// SubscribeInitialize declares what Subscribe would, without consuming.
func (s *Subscriber) SubscribeInitialize(topic string) error {
	if s.closing.Err() != nil {
		return ErrClosed
	}
	sub, err := s.broker.newSubscription(Queue{Name: topic})
	if err != nil {
		return err
	}
	conn, err := sub.connectFirst(s.closing)
	if err == nil {
		conn.Shut()
	}
	return err
}

// Health is [Consumer.Health] for the current subscriptions. It knows of a store
// only through the messages that wait for it.
func (s *Subscriber) Health() error {
	if s.closing.Err() != nil {
		return ErrClosed
	}
	s.mu.Lock()
	subs := slices.Collect(maps.Keys(s.subs))
	s.mu.Unlock()
	return healthOf(subs, func() error { return nil })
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

// outlet hands messages to a router that is not ours.
type outlet struct {
	messages chan *message.Message
	sending  sync.RWMutex // read-locked from the check of Stop to the end of the send
}

// handle takes the message's ack or nack as the end of its run.
func (o *outlet) handle(r *run, msg *message.Message) invoke.Result {
	ctx, cancel := context.WithCancel(msg.Context())
	defer cancel()
	msg.SetContext(ctx)
	acked, nacked := msg.Acked(), msg.Nacked()
	if !o.send(msg, r.Terms.Stop) {
		return invoke.Result{Err: errStopped}
	}
	return r.Await(acked, nacked, r.sub.abandoned.Done())
}

func (o *outlet) send(msg *message.Message, stop <-chan struct{}) bool {
	o.sending.RLock()
	defer o.sending.RUnlock()
	select {
	case <-stop:
		return false
	default:
	}
	select {
	case o.messages <- msg:
		return true
	case <-stop:
		return false
	}
}

// close is called once every session has stopped, so no send follows it.
func (o *outlet) close() {
	o.sending.Lock()
	defer o.sending.Unlock()
	close(o.messages)
}
