package consumer_test

import (
	"fmt"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/consumer"
	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

func TestPriorityHoldsUpNoRetryThatIsDue(t *testing.T) {
	r := newRig(t, dedup.Config{})
	var retried []string
	stop := r.start(consumer.Config{Concurrency: 1, RetryDelays: []time.Duration{2 * time.Second}}, func(msg *message.Message) error {
		if r.tries.Add(msg.UUID) == 1 {
			return errBoom
		}
		retried = append(retried, fmt.Sprint(msg.UUID, "/", consumer.DeliveryOf(msg).Priority))
		return r.effect(msg)
	})
	r.send(testenv.Orders(3, 1)...)
	r.Events.Await(t, 3, dedup.Retried)
	r.send(amqp.Publishing{MessageId: "urgent", Priority: 9})
	r.finish(stop, 4, 4)
	assert.Equal(t, "urgent/9", retried[3])
}

func TestPriorityHidesNoParkedMessage(t *testing.T) {
	r := newRig(t, dedup.Config{})
	r.start(consumer.Config{}, func(*message.Message) error { return dedup.Permanent(errBoom) })
	r.send(append(testenv.Orders(5, 1), amqp.Publishing{MessageId: "urgent", Priority: 9})...)
	r.Events.Await(t, 6, dedup.DeadLettered)
	list, err := exec.Command(testenv.Build(t, "./cmd/dedupctl"), "--amqp", broker().URL(), "dead", "list", r.queue).Output()
	require.NoError(t, err)
	assert.Equal(t, 1, strings.Count(string(list), "urgent"), "%s", list)
}
