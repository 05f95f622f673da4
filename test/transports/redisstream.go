package transports

import (
	"github.com/ThreeDotsLabs/watermill-redisstream/pkg/redisstream"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

var streamServer = testenv.Shared(testenv.StartRedis)

type redisStream struct{}

func (redisStream) create(testenv.TB, Topic) string { return streamServer().Addr }

func (redisStream) publisher(t testenv.TB, topic Topic) message.Publisher {
	publisher, err := redisstream.NewPublisher(redisstream.PublisherConfig{Client: testenv.RedisClient(t, topic.Addr)}, nil)
	check(t, err)
	return publisher
}

func (redisStream) subscriber(t testenv.TB, topic Topic) message.Subscriber {
	subscriber, err := redisstream.NewSubscriber(redisstream.SubscriberConfig{
		Client:        testenv.RedisClient(t, topic.Addr),
		ConsumerGroup: group,
		MaxIdleTime:   topic.AckDeadline,
		ClaimInterval: topic.AckDeadline / 4,
	}, nil)
	check(t, err)
	return subscriber
}
