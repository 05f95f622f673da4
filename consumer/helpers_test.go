package consumer_test

import (
	"crypto/tls"
	"errors"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/consumer"
	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/redisstore"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

var (
	tlsAddr   string
	tlsClient *tls.Config
	broker    = testenv.Shared(func(t testenv.TB) *testenv.RabbitMQ {
		var config string
		tlsAddr = testenv.Addr(t)
		config, tlsClient = testenv.RabbitTLS(t, tlsAddr)
		return testenv.StartRabbitMQWith(t, config)
	})
	redisServer = testenv.Shared(testenv.StartRedis)
	errBoom     = errors.New("boom")
	quickly     = []time.Duration{50 * time.Millisecond, 50 * time.Millisecond}
)

// rig is a queue's name, a Guard on Redis and a ledger.
type rig struct {
	*testenv.Guard
	t      *testing.T
	queue  string
	ledger testenv.Ledger
	tries  testenv.Ledger
}

func newRig(t *testing.T, config dedup.Config) *rig {
	t.Parallel()
	broker()
	r := &rig{
		Guard: testenv.NewGuard(t, redisstore.New(redisServer().Client(t), redisstore.Config{}), config),
		t:     t, queue: testenv.Name(t),
	}
	broker().DeleteAtEnd(t, r.queue)
	return r
}

func (r *rig) consumer(config consumer.Config) *consumer.Consumer {
	if config.URL == "" {
		config.URL = broker().URL()
	}
	config.Guard, config.Logger = r.Guard.Guard, r.Log.Logger()
	c, err := consumer.New(config)
	require.NoError(r.t, err)
	return c
}

func (r *rig) start(config consumer.Config, handler message.NoPublishHandlerFunc) (stop func() error) {
	c := r.consumer(config)
	c.Handle(r.queue, handler)
	return testenv.Start(r.t, c)
}

func (r *rig) send(messages ...amqp.Publishing) { broker().Publish(r.t, r.queue, messages...) }

func (r *rig) effect(msg *message.Message) error {
	r.ledger.Add(msg.UUID)
	return nil
}

// finish waits for deliveries to be handled or skipped, stops the consumer, and
// checks that each of keys took effect once and that nothing is left over.
func (r *rig) finish(stop func() error, keys, deliveries int) {
	r.t.Helper()
	r.Events.Await(r.t, deliveries, dedup.Handled, dedup.Duplicate)
	require.NoError(r.t, stop())
	assert.Equal(r.t, keys, r.ledger.Keys(), "lost")
	assert.Empty(r.t, r.ledger.Doubled(), "doubled")
	assert.Zero(r.t, broker().Depth(r.t, r.queue, r.queue+".dead"), "left over")
}
