//go:build soak

package faults

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

func TestRabbitMQClusterLosesItsLeader(t *testing.T) {
	nodes := testenv.StartRabbitMQCluster(t)
	s := startService(t, setting{urls: []string{nodes[0].URL(), nodes[1].URL(), nodes[2].URL()}})
	for range 2 {
		s.under(func() {
			leader := nodes[2].Ctl("eval", `{ok, Q} = rabbit_amqqueue:lookup(rabbit_misc:r(<<"/">>, queue, <<"`+s.queue+`">>)), element(2, amqqueue:get_pid(Q)).`)
			i := slices.IndexFunc(nodes, func(node *testenv.RabbitMQ) bool { return node.Node == leader })
			require.GreaterOrEqual(t, i, 0, leader)
			nodes[i].Kill()
			s.ledger.AwaitKeys(t, s.sent.Keys()+100) // orders flow without it
			nodes[i].Start()
		})
	}
	s.verify(false)
}
