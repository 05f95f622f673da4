package publisher_test

import (
	"bytes"
	"testing"
	"time"

	wamqp "github.com/ThreeDotsLabs/watermill-amqp/v2/pkg/amqp"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/publisher"
)

// fullQueue returns a queue that refuses messages until its one message is taken.
func fullQueue(t *testing.T) string {
	queue := testenv.Name(t)
	broker().Declare(t, queue, amqp.Table{"x-max-length": 1, "x-overflow": "reject-publish"})
	broker().Publish(t, queue, amqp.Publishing{})
	return queue
}

func TestNackInAFanOutIsNotSentAgain(t *testing.T) {
	full := fullQueue(t)
	alsoTo := func(header string) publisher.Config {
		return publisher.Config{Marshaler: wamqp.DefaultMarshaler{PostprocessPublishing: func(p amqp.Publishing) amqp.Publishing {
			p.Headers[header] = []any{full}
			return p
		}}}
	}
	for name, config := range map[string]publisher.Config{"exchange": {Exchange: "amq.direct"}, "CC": alsoTo("CC"), "BCC": alsoTo("BCC")} {
		p, healthy := open(t, config)
		for _, queue := range []string{healthy, full} {
			require.NoError(t, broker().Channel(t).QueueBind(queue, healthy, "amq.direct", false, nil))
		}
		err := p.Publish(healthy, blank(), blank())
		assert.ErrorIs(t, err, publisher.ErrPartlyRefused, name)
		assert.ErrorIs(t, err, publisher.ErrRefused, name)
		broker().Take(t, healthy, 2)
		assert.Zero(t, broker().Depth(t, healthy), name)
	}
}

func TestNackByTheOnlyQueueIsSentAgain(t *testing.T) {
	proxy := testenv.StartProxy(t, broker().Addr)
	p, _ := open(t, publisher.Config{URL: testenv.AMQPURL(proxy.Addr)})
	full, sends := fullQueue(t), 0
	proxy.LoseReply(func(request []byte) bool { // It only watches, and makes room when the second try passes.
		if bytes.Contains(request, []byte("secret")) {
			sends++
			if sends == 2 {
				broker().Take(t, full, 1)
			}
		}
		return false
	})
	require.NoError(t, p.Publish(full, blank()))
	assert.Equal(t, "secret", string(broker().Take(t, full, 1)[0].Body))
}

func TestDirectReplyIsNotUnroutable(t *testing.T) {
	p, requests := open(t, publisher.Config{})
	caller := broker().Channel(t)
	replies, err := caller.Consume("amq.rabbitmq.reply-to", "", true, false, false, false, nil)
	require.NoError(t, err)
	require.NoError(t, caller.Publish("", requests, false, false, amqp.Publishing{ReplyTo: "amq.rabbitmq.reply-to", CorrelationId: "call"}))
	request := broker().Take(t, requests, 1)[0]

	reply := withProperties(t, publisher.Properties{CorrelationID: request.CorrelationId})
	require.NoError(t, p.Publish(request.ReplyTo, reply))
	select {
	case got := <-replies:
		assert.Equal(t, "call", got.CorrelationId)
	case <-time.After(time.Minute):
		t.Fatal("no reply came")
	}
	require.NoError(t, caller.Close())
	assert.NoError(t, p.Publish(request.ReplyTo, reply), "its caller has gone")
}
