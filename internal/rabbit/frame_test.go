package rabbit_test

import (
	"bytes"
	"sort"
	"strings"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

const largeFrame = 1 << 20

var largeFrameBroker = testenv.Shared(func(t testenv.TB) *testenv.RabbitMQ {
	return testenv.StartRabbitMQWith(t, "frame_max = 1048576\n")
})

func newSender(t *testing.T, endpoint rabbit.Endpoint) *rabbit.Sender {
	sender := rabbit.NewSender(newDialer(t, endpoint), 5*time.Second)
	t.Cleanup(func() { sender.Close(0) })
	return sender
}

// filling returns a message whose header frame has size bytes on the wire.
func filling(queue string, size int) *rabbit.Outgoing {
	// These are the frame's envelope, the content header, the table's length, and
	// the header's name, type and length.
	const overhead = 8 + 14 + 4 + 4 + 5
	return &rabbit.Outgoing{Key: queue, Publishing: amqp.Publishing{Headers: amqp.Table{"pad": strings.Repeat("x", size-overhead)}}}
}

// consume subscribes to queue on a connection made as the consumer's are.
func consume(t *testing.T, url, queue string) <-chan amqp.Delivery {
	conn, err := newDialer(t, rabbit.Endpoint{URL: url}).Dial(t.Context())
	require.NoError(t, err)
	t.Cleanup(func() { conn.Shut() })
	conn.ReceiveOnly()
	ch, err := conn.Channel()
	require.NoError(t, err)
	deliveries, err := ch.Consume(queue, "", false, false, false, false, nil)
	require.NoError(t, err)
	return deliveries
}

func receive(t *testing.T, deliveries <-chan amqp.Delivery) amqp.Delivery {
	select {
	case delivery, open := <-deliveries:
		require.True(t, open, "the connection closed")
		return delivery
	case <-time.After(30 * time.Second):
		require.FailNow(t, "no delivery came")
		return amqp.Delivery{}
	}
}

func TestSendKeepsToTheNegotiatedFrame(t *testing.T) {
	for frame, server := range map[int]*testenv.RabbitMQ{smallFrame: broker(), largeFrame: largeFrameBroker()} {
		queue := testenv.Name(t)
		server.Declare(t, queue, nil)
		sender := newSender(t, rabbit.Endpoint{URL: server.URL()})

		// The bad message is in a later chunk than the first, and the first call has
		// no connection yet.
		batch := make([]*rabbit.Outgoing, 1500)
		for i := range batch {
			batch[i] = filling(queue, 100)
		}
		tight := filling(queue, frame-99)
		tight.Spare = 100
		for _, bad := range []*rabbit.Outgoing{filling(queue, frame+100), filling(queue, frame+1), tight} {
			_, err := sender.Send(append(batch, bad)...)
			assert.ErrorIs(t, err, rabbit.ErrInvalid)
			assert.ErrorContains(t, err, "message 1501 of 1501")
		}
		assert.Zero(t, server.Depth(t, queue))

		tight.Spare = 99
		full := filling(queue, frame)
		_, err := sender.Send(full, tight)
		if assert.NoError(t, err) {
			assert.Equal(t, full.Headers, receive(t, consume(t, server.URL(), queue)).Headers)
		}
	}
}

func TestFitCountsEveryPropertyExactly(t *testing.T) {
	queue := testenv.Name(t)
	broker().Declare(t, queue, nil)
	padded := func(pad int) *rabbit.Outgoing {
		return &rabbit.Outgoing{Key: queue, Publishing: amqp.Publishing{
			ContentType: "a", ContentEncoding: "b", DeliveryMode: amqp.Persistent, Priority: 1, CorrelationId: "c", ReplyTo: "d",
			Expiration: "600000", MessageId: "e", Timestamp: time.Now(), Type: "f", UserId: "guest", AppId: "g",
			Headers: amqp.Table{"pad": make([]byte, pad), "all": []any{
				nil, true, int8(1), uint8(1), int16(1), uint16(1), 1, int32(1), uint32(1), int64(1), float32(1), 1.0,
				amqp.Decimal{Value: 1}, time.Now(), "text", amqp.Table{"in": amqp.Table{}},
			}},
		}}
	}
	tooLarge := sort.Search(smallFrame, func(pad int) bool { return padded(pad).Fit(smallFrame) != nil })

	deliveries := consume(t, broker().URL(), queue)
	broker().Publish(t, queue, padded(tooLarge-1).Publishing)
	receive(t, deliveries)

	// RabbitMQ overlooks a few bytes too many, but its consumer does not.
	broker().Publish(t, queue, padded(tooLarge).Publishing)
	select {
	case _, open := <-deliveries:
		assert.False(t, open, "one more byte would have fitted")
	case <-time.After(30 * time.Second):
		require.FailNow(t, "no delivery came")
	}
}

func TestReconnectToAnotherFrame(t *testing.T) {
	queue := testenv.Name(t)
	broker().Declare(t, queue, nil)
	largeFrameBroker().Declare(t, queue, nil)
	large := testenv.StartProxy(t, largeFrameBroker().Addr)
	small := testenv.StartProxy(t, broker().Addr)
	sender := newSender(t, rabbit.Endpoint{URL: testenv.AMQPURL(large.Addr), URLs: []string{testenv.AMQPURL(small.Addr)}})
	require.NoError(t, sender.Probe())
	send := func() error {
		_, err := sender.Send(filling(queue, 2*smallFrame))
		return err
	}

	// The first node has the message, so the error must not say that nothing was sent.
	large.Down.Store(true)
	large.LoseReply(func(request []byte) bool { return bytes.HasSuffix(request, []byte("xxxx\xce")) })
	err := send()
	require.ErrorIs(t, err, rabbit.ErrUnconfirmed)
	require.NotErrorIs(t, err, rabbit.ErrInvalid)
	require.ErrorContains(t, err, "frame_max")
	require.ErrorIs(t, send(), rabbit.ErrInvalid)

	// While no node answers, the last frame stands.
	small.Down.Store(true)
	small.Cut()
	require.ErrorIs(t, send(), rabbit.ErrInvalid)

	large.Down.Store(false)
	testenv.Await(t, 10*time.Second, "the larger frame to count", send)
}

func TestDeathRoomHoldsWhatTheBrokerAdds(t *testing.T) {
	for _, length := range []int{0, rabbit.MaxName} {
		due := testenv.Name(t)
		wait := "w" + testenv.Name(t)
		wait += strings.Repeat("w", max(0, length-len(wait)))
		broker().Declare(t, due, testenv.Quorum())
		broker().Declare(t, wait, amqp.Table{
			"x-queue-type": "quorum", "x-message-ttl": 1, "x-dead-letter-exchange": "", "x-dead-letter-routing-key": due,
			"x-dead-letter-strategy": "at-least-once", "x-overflow": "reject-publish",
		})
		room := rabbit.DeathRoom(wait)
		out := filling(wait, smallFrame-room)
		out.Spare = room
		_, err := newSender(t, rabbit.Endpoint{URL: broker().URL()}).Send(out)
		require.NoError(t, err)

		deliveries := consume(t, broker().URL(), due)
		require.NoError(t, receive(t, deliveries).Reject(true))
		again := receive(t, deliveries)
		require.Contains(t, again.Headers, "x-death")
		require.Contains(t, again.Headers, rabbit.DeliveryCount)

		arrived := rabbit.Outgoing{Publishing: amqp.Publishing{Headers: again.Headers}}
		size := sort.Search(2*smallFrame, func(frame int) bool { return arrived.Fit(frame) == nil })
		added := size - (smallFrame - room)
		assert.LessOrEqual(t, added, room)
		t.Logf("for a name of %d bytes the broker added %d, and DeathRoom is %d", len(wait), added, room)
	}
}

// This notices an amqp091 that no longer sizes a body as ReceiveOnly expects.
func TestBodyOfManyFramesIsReceivedWholeAndNotGrown(t *testing.T) {
	queue, body := testenv.Name(t), bytes.Repeat([]byte("0123456"), 10*smallFrame)
	broker().Declare(t, queue, nil)
	broker().DeleteAtEnd(t, queue)
	broker().Publish(t, queue, amqp.Publishing{Body: body})

	received := receive(t, consume(t, broker().URL(), queue)).Body
	assert.True(t, bytes.Equal(body, received))
	assert.Equal(t, len(body), cap(received))
}
