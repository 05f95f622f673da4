package publisher_test

import (
	"bytes"
	"context"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	wamqp "github.com/ThreeDotsLabs/watermill-amqp/v2/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/google/uuid"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/publisher"
)

func TestMain(m *testing.M) { testenv.Main(m) }

var broker = testenv.Shared(func(t testenv.TB) *testenv.RabbitMQ {
	return testenv.StartRabbitMQWith(t, "max_message_size = 2097152\n")
})

// open returns a publisher and an empty queue.
func open(t *testing.T, config publisher.Config) (*publisher.Publisher, string) {
	if config.URL == "" {
		config.URL = broker().URL()
	}
	p, err := publisher.New(config)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, p.Close()) })
	queue := testenv.Name(t)
	broker().Declare(t, queue, nil)
	return p, queue
}

func blank() *message.Message { return message.NewMessage("", []byte("secret")) }

func TestMessageGetsAnIDInBothPlaces(t *testing.T) {
	p, queue := open(t, publisher.Config{})
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	msg := message.NewMessageWithContext(ended, "", nil)
	msg.Metadata = message.Metadata{"k": "v", "CC": `["forwarded"]`, "x-death": "[]"}
	require.NoError(t, p.Publish(queue, msg))
	require.NoError(t, p.Publish(queue, msg))
	assert.EqualValues(t, 7, uuid.MustParse(msg.UUID).Version())
	for _, got := range broker().Take(t, queue, 2) {
		assert.Equal(t, msg.UUID, got.MessageId)
		assert.Equal(t, amqp.Table{"_watermill_message_uuid": msg.UUID, "k": "v"}, got.Headers)
		assert.Equal(t, amqp.Persistent, got.DeliveryMode)
	}

	p, queue = open(t, publisher.Config{NewID: func() string { return "mine" }, Marshaler: wamqp.DefaultMarshaler{NotPersistentDeliveryMode: true}})
	require.NoError(t, p.Publish(queue, blank()))
	got := broker().Take(t, queue, 1)[0]
	assert.Equal(t, "mine", got.MessageId)
	assert.Equal(t, amqp.Persistent, got.DeliveryMode)
}

func TestStableIDIsPinned(t *testing.T) {
	assert.Equal(t, "a24222d2-62d8-8238-a648-fc1c8630d985", publisher.StableID("test", "charge", "order-1"))
	assert.NotEqual(t, publisher.StableID("a", "bc"), publisher.StableID("ab", "c"))
}

func TestBadCallFailsAlone(t *testing.T) {
	// The topic "missing" goes to an exchange that the broker will not let us declare.
	topology := wamqp.NewDurableQueueConfig("")
	topology.Exchange.GenerateName = func(topic string) string { return map[string]string{"missing": "amq.missing"}[topic] }
	topology.Exchange.Type = "direct"
	p, queue := open(t, publisher.Config{Topology: &topology})
	broker().Declare(t, queue+"_full", amqp.Table{"x-max-length": 0, "x-overflow": "reject-publish"})

	var sent testenv.Ledger
	var wg sync.WaitGroup
	for range 8 {
		wg.Go(func() {
			for range 50 {
				a, b := blank(), blank()
				assert.NoError(t, p.Publish(queue, a, b))
				sent.Add(a.UUID)
				sent.Add(b.UUID)
			}
		})
	}
	wg.Go(func() {
		for range 100 {
			assert.ErrorIs(t, p.Publish("nowhere", blank(), blank()), publisher.ErrUnroutable)
		}
	})
	wg.Go(func() { assert.ErrorIs(t, p.Publish(queue+"_full", blank()), publisher.ErrRefused) })
	wg.Go(func() {
		for range 3 {
			err := p.Publish("missing", blank())
			assert.ErrorIs(t, err, publisher.ErrRefused)
			assert.ErrorContains(t, err, "no exchange 'amq.missing'")
			assert.ErrorIs(t, p.Publish(queue, message.NewMessage("", make([]byte, 3<<20))), publisher.ErrRefused)
		}
	})
	wg.Wait()

	var got testenv.Ledger
	for _, msg := range broker().Take(t, queue, broker().Depth(t, queue)) {
		got.Add(msg.MessageId)
	}
	assert.Equal(t, 800, got.Keys())
	for id := range sent.Counts() {
		require.Positive(t, got.Count(id))
	}
}

func TestUnroutableMayBeAllowed(t *testing.T) {
	p, _ := open(t, publisher.Config{Exchange: "amq.topic", AllowUnroutable: true})
	require.NoError(t, p.Publish("nobody.listens", blank()))
}

func TestBatchLargerThanTheWindowKeepsItsOrder(t *testing.T) {
	counts := map[dedup.Outcome]int{}
	p, queue := open(t, publisher.Config{Observer: func(_ context.Context, e dedup.Event) { counts[e.Outcome] += e.Count }})
	batch := make([]*message.Message, 5000)
	for i := range batch {
		batch[i] = message.NewMessage(fmt.Sprint(i), nil)
	}
	require.NoError(t, p.Publish(queue, batch...))
	deliveries, err := broker().Channel(t).Consume(queue, "", true, false, false, false, nil)
	require.NoError(t, err)
	for _, want := range batch {
		require.Equal(t, want.UUID, (<-deliveries).MessageId)
	}
	require.ErrorIs(t, p.Publish("nowhere", batch...), publisher.ErrUnroutable)
	assert.Equal(t, map[dedup.Outcome]int{dedup.Confirmed: 5000, dedup.Returned: 1024, dedup.PublishFailed: 3976}, counts)
}

func TestInvalidBatchSendsNothing(t *testing.T) {
	p, queue := open(t, publisher.Config{MaxBody: 100})
	with := func(name, value string) *message.Message {
		msg := blank()
		msg.Metadata.Set(name, value)
		return msg
	}
	for want, bad := range map[string]*message.Message{
		"ID has 256 bytes":      message.NewMessage(strings.Repeat("i", 256), nil),
		"payload has 101 bytes": message.NewMessage("", make([]byte, 101)),
		"name has 256 bytes":    with(strings.Repeat("n", 256), ""),
		"headers have":          with("big", strings.Repeat("secret", 30_000)),
		"it is nil":             nil,
	} {
		err := p.Publish(queue, blank(), bad)
		require.ErrorIs(t, err, publisher.ErrInvalid)
		require.ErrorContains(t, err, want)
		assert.NotContains(t, err.Error(), "secret")
	}
	require.ErrorIs(t, p.Publish(strings.Repeat("t", 256), blank()), publisher.ErrInvalid)
	require.NoError(t, p.Publish(queue, with("big", strings.Repeat("x", 120<<10))))
	assert.Equal(t, 1, broker().Depth(t, queue))
}

func TestWrongPasswordIsNotShown(t *testing.T) {
	for _, url := range []string{"amqp://guest:hunter2@" + broker().Addr, "amqp://guest:hunter2 @" + broker().Addr, "guest:hunter2@localhost"} {
		_, err := publisher.New(publisher.Config{URL: url})
		require.Error(t, err)
		assert.NotContains(t, err.Error(), "hunter2")
	}
}

func TestLinkCutBetweenPublishAndConfirm(t *testing.T) {
	proxy := testenv.StartProxy(t, broker().Addr)
	p, queue := open(t, publisher.Config{URL: testenv.AMQPURL(proxy.Addr)})
	cut, msg := proxy.LoseReply(func(request []byte) bool { return bytes.Contains(request, []byte("secret")) }), blank()
	require.NoError(t, p.Publish(queue, msg))
	<-cut
	for _, got := range broker().Take(t, queue, 2) {
		assert.Equal(t, msg.UUID, got.MessageId)
	}
}

func TestDeadLinkNeverGivesSuccess(t *testing.T) {
	proxy := testenv.StartProxy(t, broker().Addr)
	p, queue := open(t, publisher.Config{URL: testenv.AMQPURL(proxy.Addr), Timeout: 2 * time.Second})
	proxy.Frozen.Store(true)
	require.ErrorIs(t, p.Publish(queue, blank()), publisher.ErrUnconfirmed)
	proxy.Frozen.Store(false)
	require.NoError(t, p.Publish(queue, blank()))
}

func TestMemoryAlarmBlocksNeitherPublishNorCloseForever(t *testing.T) {
	hasty, queue := open(t, publisher.Config{Timeout: 2 * time.Second})
	patient, _ := open(t, publisher.Config{Timeout: time.Hour})
	survivor, _ := open(t, publisher.Config{Timeout: time.Hour})
	broker().Ctl("set_vm_memory_high_watermark", "0")

	megabytes := make([]*message.Message, 30) // more than the sockets' buffers hold
	for i := range megabytes {
		megabytes[i] = message.NewMessage(fmt.Sprint(i), make([]byte, 1<<20))
	}
	closed, survived := make(chan error), make(chan error)
	go func() { closed <- patient.Publish(queue, megabytes...) }()
	go func() { survived <- survivor.Publish(queue, blank()) }()
	err := hasty.Publish(queue, megabytes...)
	assert.ErrorIs(t, err, publisher.ErrUnconfirmed)
	assert.ErrorContains(t, err, "low on memory")
	assert.NoError(t, patient.Close())
	assert.ErrorIs(t, <-closed, publisher.ErrClosed)
	assert.ErrorIs(t, patient.Publish(queue, blank()), publisher.ErrClosed)

	broker().Ctl("set_vm_memory_high_watermark", "0.6")
	require.NoError(t, <-survived)
}
