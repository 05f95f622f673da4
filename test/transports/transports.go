// Package transports runs the Guard on Watermill's other Pub/Subs. It starts their
// servers, for its own tests and for the benchmark.
//
// PostgreSQL, Redis and NATS are real. Kafka is franz-go's kfake, which speaks its
// protocol, as neither Debian nor conda-forge has a broker.
package transports

import (
	"errors"
	"io"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

// group is the consumer group that every subscriber joins.
const group = "billing"

// Topic is a topic on a running server. Another process can use it too.
type Topic struct {
	Transport string
	Addr      string // of the server, as its client wants it
	Name      string
	// AckDeadline is how long a message may be in hand before it is sent again.
	// Kafka has none, so there it is how long a dead member keeps its partitions.
	AckDeadline time.Duration
}

// transport is one Pub/Sub. Its functions fail t if they fail.
type transport interface {
	// create makes the topic, and returns the address of its server.
	create(t testenv.TB, topic Topic) (addr string)
	publisher(t testenv.TB, topic Topic) message.Publisher
	subscriber(t testenv.TB, topic Topic) message.Subscriber
}

// The transports.
const (
	SQL         = "watermill-sql"
	RedisStream = "watermill-redisstream"
	NATS        = "watermill-nats"
	Kafka       = "watermill-kafka"
)

var byName = map[string]transport{SQL: postgres{}, RedisStream: redisStream{}, NATS: jetStream{}, Kafka: fakeKafka{}}

// NewTopic creates a topic. No other may have its name.
func NewTopic(t testenv.TB, transport, name string, ackDeadline time.Duration) Topic {
	topic := Topic{Transport: transport, Name: name, AckDeadline: ackDeadline}
	topic.Addr = byName[transport].create(t, topic)
	return topic
}

// Publish returns once the server has the messages.
func (topic Topic) Publish(t testenv.TB, messages ...*message.Message) {
	publisher := byName[topic.Transport].publisher(t, topic)
	check(t, errors.Join(publisher.Publish(topic.Name, messages...), publisher.Close()))
}

// Subscriber returns a subscriber in the topic's one consumer group. It is closed
// when t ends.
func (topic Topic) Subscriber(t testenv.TB) message.Subscriber {
	subscriber := byName[topic.Transport].subscriber(t, topic)
	closeAtEnd(t, subscriber)
	return subscriber
}

func closeAtEnd(t testenv.TB, c io.Closer) { t.Cleanup(func() { _ = c.Close() }) }

func check(t testenv.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("transports: %v", err)
	}
}
