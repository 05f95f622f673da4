package transports

import (
	"context"
	"reflect"
	"time"

	wmnats "github.com/ThreeDotsLabs/watermill-nats/v2/pkg/nats"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"

	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

var natsServer = testenv.Shared(func(t testenv.TB) *server.Server {
	s, err := server.NewServer(&server.Options{
		Host: "127.0.0.1", Port: server.RANDOM_PORT, JetStream: true, StoreDir: testenv.Dir(t), NoSigs: true,
	})
	check(t, err)
	s.Start()
	t.Cleanup(s.Shutdown)
	if !s.ReadyForConnections(time.Minute) {
		t.Fatalf("transports: NATS did not start")
	}
	return s
})

type jetStream struct{}

// create makes the consumer too. The client deletes one that it made itself when
// its subscriber closes.
func (jetStream) create(t testenv.TB, topic Topic) string {
	url := natsServer().ClientURL()
	conn, err := nats.Connect(url)
	check(t, err)
	defer conn.Close()
	js, err := conn.JetStream(nats.MaxWait(time.Minute))
	check(t, err)
	_, err = js.AddStream(&nats.StreamConfig{Name: topic.Name})
	check(t, err)
	_, err = js.AddConsumer(topic.Name, &nats.ConsumerConfig{
		Durable: group, DeliverGroup: group, DeliverSubject: nats.NewInbox(),
		AckPolicy: nats.AckExplicitPolicy, AckWait: topic.AckDeadline, MaxAckPending: 32,
	})
	check(t, err)
	return url
}

func (jetStream) publisher(t testenv.TB, topic Topic) message.Publisher {
	publisher, err := wmnats.NewPublisher(wmnats.PublisherConfig{URL: topic.Addr}, nil)
	check(t, err)
	return publisher
}

func (jetStream) subscriber(t testenv.TB, topic Topic) message.Subscriber {
	return newNATSSubscriber(t, withManualAck(natsConfig(topic)))
}

// natsSubscriber is watermill-nats's subscriber, stopped by closing its connection.
// Its own way of stopping closes a channel that it may still be sending on, which
// fails the race detector and can panic.
type natsSubscriber struct {
	inner *wmnats.Subscriber
	conn  *nats.Conn
}

func newNATSSubscriber(t testenv.TB, config wmnats.SubscriberConfig) natsSubscriber {
	conn, err := nats.Connect(config.URL)
	check(t, err)
	inner, err := wmnats.NewSubscriberWithNatsConn(conn, config.GetSubscriberSubscriptionConfig(), nil)
	check(t, err)
	return natsSubscriber{inner, conn}
}

// String gives the name that a router would give the inner subscriber.
func (s natsSubscriber) String() string { return reflect.TypeOf(s.inner).Elem().String() }

func (s natsSubscriber) Subscribe(ctx context.Context, topic string) (<-chan *message.Message, error) {
	in, err := s.inner.Subscribe(context.WithoutCancel(ctx), topic)
	if err != nil {
		return nil, err
	}
	out := make(chan *message.Message)
	go func() {
		defer close(out)
		for {
			select {
			case msg := <-in:
				// A message's context still ends with its subscription.
				delivery, cancel := context.WithCancel(ctx)
				context.AfterFunc(msg.Context(), cancel)
				msg.SetContext(delivery)
				out <- msg
			case <-ctx.Done():
				return
			}
		}
	}()
	return out, nil
}

func (s natsSubscriber) Close() error {
	s.conn.Close()
	return nil
}

func natsConfig(topic Topic) wmnats.SubscriberConfig {
	return wmnats.SubscriberConfig{
		URL: topic.Addr, QueueGroupPrefix: group, AckWaitTimeout: topic.AckDeadline,
		JetStream: wmnats.JetStreamConfig{DurablePrefix: group},
	}
}
