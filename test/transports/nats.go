package transports

import (
	"time"

	wnats "github.com/ThreeDotsLabs/watermill-nats/v2/pkg/nats"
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
	publisher, err := wnats.NewPublisher(wnats.PublisherConfig{URL: topic.Addr}, nil)
	check(t, err)
	return publisher
}

func (jetStream) subscriber(t testenv.TB, topic Topic) message.Subscriber {
	subscriber, err := wnats.NewSubscriber(withManualAck(natsConfig(topic)), nil)
	check(t, err)
	return subscriber
}

func natsConfig(topic Topic) wnats.SubscriberConfig {
	return wnats.SubscriberConfig{
		URL: topic.Addr, QueueGroupPrefix: group, AckWaitTimeout: topic.AckDeadline,
		JetStream: wnats.JetStreamConfig{DurablePrefix: group},
	}
}
