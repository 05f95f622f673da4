package relay

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/watermilldedup/watermill-dedup/internal/usercode"
)

// Publish cannot be interrupted, so a call that outlasts its timeout is left
// running. At these limits the relay leaves a topic, or all, to other replicas
// until a call returns.
const (
	maxAbandonedPerTopic = 3
	maxAbandoned         = 256
)

// refusal is an error that the publisher returned.
type refusal struct{ error }

// boundedPublisher makes calls of a user's publisher that end in time.
type boundedPublisher struct {
	inner   message.Publisher
	timeout time.Duration

	mu             sync.Mutex
	abandoned      map[string]int // by topic
	totalAbandoned int
}

func newBoundedPublisher(inner message.Publisher, timeout time.Duration) *boundedPublisher {
	return &boundedPublisher{inner: inner, timeout: timeout, abandoned: map[string]int{}}
}

// accepts reports whether another call for topic may be risked.
func (p *boundedPublisher) accepts(topic string) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.abandoned[topic] < maxAbandonedPerTopic && p.totalAbandoned < maxAbandoned
}

// publish publishes events, and calls release when the publisher has returned,
// which may be long after publish has.
func (p *boundedPublisher) publish(ctx context.Context, topic string, events []*message.Message, release func()) error {
	wait, cancel := context.WithTimeout(ctx, p.timeout)
	defer cancel()
	// The events' context ends only if the call is abandoned, as an in-memory
	// publisher may hand it on to subscribers.
	eventContext, abandon := context.WithCancel(context.WithoutCancel(ctx))
	defer context.AfterFunc(wait, abandon)()
	for _, event := range events {
		event.SetContext(eventContext)
	}

	err := errors.New("the publisher ended its goroutine")
	returned := make(chan struct{})
	go func() {
		defer close(returned)
		defer release()
		err = usercode.Call(func() error { return p.inner.Publish(topic, events...) })
	}()
	select {
	case <-returned:
		if err == nil {
			return nil
		}
		if wait.Err() == nil {
			return refusal{err}
		}
	case <-wait.Done():
		abandon()
		p.countAbandoned(topic, 1)
		go func() {
			<-returned
			p.countAbandoned(topic, -1)
		}()
	}
	return fmt.Errorf("the publisher did not finish within Config.PublishTimeout, which is %v", p.timeout)
}

func (p *boundedPublisher) countAbandoned(topic string, change int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.totalAbandoned += change
	p.abandoned[topic] += change
	if p.abandoned[topic] == 0 {
		delete(p.abandoned, topic)
	}
}
