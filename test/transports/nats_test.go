package transports

import (
	"context"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/memstore"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

// Without nats.ManualAck, the client acks a message that is still in hand when
// watermill-nats gives it up. That deadline is half the default, to save time. The
// server's is long, so that only a nack brings the message back.
func TestNATSWithoutManualAckLosesNoMessageThatWaits(t *testing.T) {
	t.Parallel()
	topic := NewTopic(t, NATS, testenv.Name(t), time.Hour)
	config := natsConfig(topic)
	config.AckWaitTimeout = 15 * time.Second
	subscriber := newNATSSubscriber(t, config)
	guard, router := testenv.NewGuard(t, memstore.New(memstore.Config{}), dedup.Config{}), testenv.NewRouter(t)
	router.AddMiddleware(guard.Middleware)
	var ledger testenv.Ledger
	router.AddConsumerHandler("charge", topic.Name, subscriber, func(msg *message.Message) error {
		ledger.Add(msg.UUID)
		return nil
	})
	testenv.Start(t, router)

	_, err := guard.Do(t.Context(), dedup.Call{Scope: "charge", Key: "a"}, func(context.Context) ([]byte, error) {
		topic.Publish(t, message.NewMessage("a", nil))
		guard.Events.Await(t, 1, dedup.Busy)
		return nil, errDeclined
	})
	require.ErrorIs(t, err, errDeclined)
	ledger.AwaitKeys(t, 1)
}
