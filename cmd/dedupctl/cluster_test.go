//go:build soak

package main

import (
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

func TestDeadNodeBlocksAndHidesNothing(t *testing.T) {
	nodes := testenv.StartRabbitMQCluster(t)
	on := func(node *testenv.RabbitMQ) deadRig {
		return deadRig{ctl{t, []string{"DEDUP_AMQP=" + node.URL()}}, "orders", "orders.dead"}
	}
	nodes[0].Declare(t, "orders", testenv.Quorum())
	// The node that will die also leads the dead queue, whose count is zero until another does.
	nodes[2].Declare(t, "orders.dead", testenv.Quorum())
	nodes[0].Publish(t, "orders.dead", parkedCopy(amqp.Delivery{MessageId: "a"}, "boom", night), parkedCopy(amqp.Delivery{MessageId: "b"}, "boom", night))

	slow := on(nodes[2]).command("replay", "--all", "--rate", "0.01")
	require.NoError(t, slow.Start())
	testenv.AwaitCount(t, "the first replay", 1, func() int { return nodes[0].Depth(t, "orders") })
	nodes[2].Kill()
	require.NoError(t, slow.Process.Kill())
	require.Error(t, slow.Wait())

	assert.Contains(t, on(nodes[0]).do(0, "replay", "b"), "replayed  1\n")
}
