package main

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/components/requestreply"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/consumer"
	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/memstore"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

var broker = testenv.Shared(testenv.StartRabbitMQ)

func Example() {
	if err := run(broker().URL()); err != nil {
		fmt.Println(err)
	}
	// Output:
	// charged 1001
	// receipt R-1001
	// receipt R-1001
}

func TestRequestReply(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	broker().DeleteAtEnd(t, commandQueue)
	guard := testenv.NewGuard(t, memstore.New(memstore.Config{}), dedup.Config{})
	link, err := connect(ctx, broker().URL())
	require.NoError(t, err)
	defer link.close()
	c, err := consumer.New(consumer.Config{URL: broker().URL(), Guard: guard.Guard, Logger: guard.Log.Logger()})
	require.NoError(t, err)
	var tries, payments testenv.Ledger
	serve(c, guard.Guard, link.backend, func(_ context.Context, cmd charge) (receipt, error) {
		switch {
		case cmd.Order == "declined":
			return receipt{}, dedup.Permanent(errors.New("the card was declined"))
		case cmd.Order == "flaky" && tries.Add(cmd.Order) == 1:
			return receipt{}, errors.New("the provider is down")
		}
		return receipt{Number: fmt.Sprint(cmd.Order, "#", payments.Add(cmd.Order))}, nil
	})
	stop := testenv.Start(t, c)

	request := func(order, replyTo string) amqp.Publishing {
		return amqp.Publishing{
			MessageId: order, ReplyTo: replyTo, Body: fmt.Appendf(nil, `{"order":%q}`, order),
			Headers: amqp.Table{requestreply.OperationIDMetadataKey: "call to " + replyTo},
		}
	}
	assertPaidOnce := func(t *testing.T, order string) {
		got, err := link.call(ctx, charge{Order: order})
		assert.NoError(t, err)
		assert.Equal(t, order+"#1", got.Number)
	}

	t.Run("a caller that has gone causes no retry", func(t *testing.T) {
		broker().Publish(t, commandQueue, request("gone", "replies.gone"))
		guard.Events.Await(t, 2, dedup.Handled) // The order and the call.
		assert.Zero(t, guard.Events.Count(dedup.Retried))
		assertPaidOnce(t, "gone")
	})
	t.Run("a message that is sent again by a new call is answered", func(t *testing.T) {
		for _, queue := range []string{"replies.first", "replies.second"} {
			broker().Declare(t, queue, nil)
			broker().Publish(t, commandQueue, request("again", queue))
			assert.JSONEq(t, `{"Number":"again#1"}`, string(broker().Take(t, queue, 1)[0].Body))
		}
	})
	t.Run("a call that is delivered twice has one reply", func(t *testing.T) {
		broker().Declare(t, "replies.twice", nil)
		skipped := guard.Events.Count(dedup.Duplicate)
		broker().Publish(t, commandQueue, request("twice", "replies.twice"), request("twice", "replies.twice"))
		guard.Events.Await(t, skipped+1, dedup.Duplicate)
		assert.Equal(t, 1, broker().Depth(t, "replies.twice"))
	})
	t.Run("a reply that is refused is retried without the command", func(t *testing.T) {
		broker().Declare(t, "replies.full", amqp.Table{"x-max-length": 1, "x-overflow": "reject-publish"})
		broker().Publish(t, "replies.full", amqp.Publishing{})
		broker().Publish(t, commandQueue, request("refused", "replies.full"))
		guard.Events.Await(t, 1, dedup.Retried)
		assert.JSONEq(t, `{"Number":"refused#1"}`, string(broker().Take(t, "replies.full", 2)[1].Body))
	})
	t.Run("calls at the same time share one payment", func(t *testing.T) {
		var calls sync.WaitGroup
		for range 8 {
			calls.Go(func() { assertPaidOnce(t, "twins") })
		}
		calls.Wait()
	})
	t.Run("only a final error is a reply", func(t *testing.T) {
		assertPaidOnce(t, "flaky")
		_, err := link.call(ctx, charge{Order: "declined"})
		assert.ErrorContains(t, err, "the card was declined")
		_, err = link.call(ctx, charge{Order: "flaky", Cents: 1})
		assert.ErrorContains(t, err, "different content")
	})
	t.Run("a reply goes only to a reply queue", func(t *testing.T) {
		broker().Publish(t, commandQueue, request("astray", commandQueue))
		assert.Contains(t, broker().Take(t, commandQueue+".dead", 1)[0].Headers["x-dedup-reason"], "reply-to")
	})

	require.NoError(t, stop())
	assert.Empty(t, payments.Doubled())
	assert.Zero(t, broker().Depth(t, commandQueue, commandQueue+".dead"))
}
