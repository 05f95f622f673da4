package faults

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/consumer"
	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/redisstore"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/publisher"
)

// service is a publisher and a consumer in this process. The consumer has no
// retries, so a healthy message that is charged with a failure is parked.
type service struct {
	*testenv.Guard
	t       *testing.T
	queue   string
	ledger  testenv.Ledger
	excused testenv.Ledger // keys for which the Guard reported that a second run may come
	sent    testenv.Ledger
	p       *publisher.Publisher
	stop    func() error
}

type setting struct {
	urls   []string // default the shared broker
	client redis.UniversalClient
	store  redisstore.Config
	lease  time.Duration
	work   func(*message.Message)
}

func startService(t *testing.T, set setting) *service {
	if set.urls == nil {
		set.urls = []string{broker().URL()}
	}
	s := &service{t: t, queue: testenv.Name(t)}
	broker().DeleteAtEnd(t, s.queue)
	if set.client == nil {
		set.client = redisServer().Client(t)
	}
	s.Guard = testenv.NewGuard(t, redisstore.New(set.client, set.store), dedup.Config{Namespace: "faults", Lease: set.lease, Observer: func(_ context.Context, e dedup.Event) {
		if e.Outcome == dedup.LeaseLost || e.Outcome == dedup.Unrecorded {
			s.excused.Add(e.Key)
		}
	}})
	c, err := consumer.New(consumer.Config{URLs: set.urls, Guard: s.Guard.Guard, RetryDelays: []time.Duration{}, Logger: s.Log.Logger()})
	require.NoError(t, err)
	c.Handle(s.queue, func(msg *message.Message) error {
		time.Sleep(10 * time.Millisecond)
		if set.work != nil {
			set.work(msg)
		}
		if err := msg.Context().Err(); err != nil {
			return err
		}
		s.ledger.Add(msg.UUID)
		return nil
	})
	s.stop = testenv.Start(t, c)
	s.p, err = publisher.New(publisher.Config{URLs: set.urls, Timeout: 2 * time.Minute})
	require.NoError(t, err)
	t.Cleanup(func() { _ = s.p.Close() })
	return s
}

// send publishes n new orders, each twice.
func (s *service) send(n int) {
	var batch []*message.Message
	for range n {
		id := fmt.Sprint(s.sent.Keys())
		s.sent.Add(id)
		batch = append(batch, message.NewMessage(id, nil), message.NewMessage(id, nil))
	}
	assert.NoError(s.t, s.p.Publish(s.queue, batch...))
}

// under runs fault while orders flow, from before it until after it.
func (s *service) under(fault func()) {
	var wg sync.WaitGroup
	done := make(chan struct{})
	wg.Go(func() {
		for i := 0; i < 3000; i++ {
			select {
			case <-done:
				return
			case <-time.After(50 * time.Millisecond):
				s.send(3)
			}
		}
	})
	defer func() {
		close(done)
		wg.Wait()
		s.send(20)
	}()
	s.ledger.AwaitKeys(s.t, s.ledger.Keys()+10)
	fault()
}

// verify waits for every order, and checks that none was parked, and that none
// ran twice unless the Guard said that it might.
func (s *service) verify(mayDouble bool) {
	s.t.Helper()
	s.ledger.AwaitKeys(s.t, s.sent.Keys())
	s.Events.Await(s.t, 2*s.sent.Keys(), dedup.Handled, dedup.Duplicate)
	require.NoError(s.t, s.stop())
	assert.Zero(s.t, s.Events.Count(dedup.DeadLettered), s.Log.String())
	for key := range s.ledger.Doubled() {
		assert.True(s.t, mayDouble && s.excused.Count(key) > 0, "%s ran twice:\n%s", key, cmp.Or(s.Log.String(), "nothing was logged"))
	}
}
