package pubsub

import (
	"testing"
	"time"

	wamqp "github.com/ThreeDotsLabs/watermill-amqp/v2/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/tests"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/consumer"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/publisher"
)

// The features are explained in docs/guarantees.md.
func TestWatermillSuite(t *testing.T) {
	url := testenv.StartRabbitMQ(t).URL()
	for name, ordered := range map[string]bool{"concurrent": false, "ordered": true} {
		t.Run(name, func(t *testing.T) {
			open := func(t *testing.T, topology *wamqp.Config) (message.Publisher, message.Subscriber) {
				// The suite nacks a message many times and then expects it back.
				delays := make([]time.Duration, 400)
				for i := range delays {
					delays[i] = 10 * time.Millisecond
				}
				subscriber, err := consumer.NewSubscriber(consumer.Config{
					URL: url, Topology: topology, Ordered: ordered, RetryDelays: delays,
					DrainTimeout: time.Second, Logger: new(testenv.Log).Logger(),
				})
				require.NoError(t, err)
				sender, err := publisher.New(publisher.Config{URL: url, Topology: topology})
				require.NoError(t, err)
				t.Cleanup(func() { assert.NoError(t, sender.Close()) })
				return sender, subscriber
			}
			tests.TestPubSub(t, tests.Features{
				ConsumerGroups: true, Persistent: true, ForceShort: !testenv.Soak,
				GuaranteedOrder: ordered, GuaranteedOrderWithSingleSubscriber: ordered,
			}, func(t *testing.T) (message.Publisher, message.Subscriber) {
				return open(t, nil)
			}, func(t *testing.T, group string) (message.Publisher, message.Subscriber) {
				return open(t, new(wamqp.NewDurablePubSubConfig("", wamqp.GenerateQueueNameTopicNameWithSuffix(group))))
			})
		})
	}
}
