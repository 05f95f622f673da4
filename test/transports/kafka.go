package transports

import (
	"time"

	"github.com/IBM/sarama"
	"github.com/ThreeDotsLabs/watermill-kafka/v3/pkg/kafka"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/twmb/franz-go/pkg/kfake"

	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

const kafkaPartitions = 4

type fakeKafka struct{}

func (fakeKafka) create(t testenv.TB, topic Topic) string {
	cluster, err := kfake.NewCluster(kfake.NumBrokers(1), kfake.SeedTopics(kafkaPartitions, topic.Name), kfake.GroupMinSessionTimeout(time.Second))
	check(t, err)
	t.Cleanup(cluster.Close)
	return cluster.ListenAddrs()[0]
}

func (fakeKafka) publisher(t testenv.TB, topic Topic) message.Publisher {
	config := kafka.DefaultSaramaSyncPublisherConfig()
	config.Version = sarama.V2_8_0_0
	publisher, err := kafka.NewPublisher(kafka.PublisherConfig{Brokers: []string{topic.Addr}, Marshaler: kafka.DefaultMarshaler{}, OverwriteSaramaConfig: config}, nil)
	check(t, err)
	return publisher
}

func (fakeKafka) subscriber(t testenv.TB, topic Topic) message.Subscriber {
	config := kafka.DefaultSaramaSubscriberConfig()
	config.Version = sarama.V2_8_0_0
	config.Consumer.Offsets.Initial = sarama.OffsetOldest
	config.Consumer.Group.Session.Timeout = topic.AckDeadline
	config.Consumer.Group.Heartbeat.Interval = topic.AckDeadline / 10
	subscriber, err := kafka.NewSubscriber(kafka.SubscriberConfig{
		Brokers: []string{topic.Addr}, ConsumerGroup: group, Unmarshaler: kafka.DefaultMarshaler{}, OverwriteSaramaConfig: config,
	}, nil)
	check(t, err)
	return subscriber
}
