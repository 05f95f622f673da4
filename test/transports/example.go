package transports

import (
	wmnats "github.com/ThreeDotsLabs/watermill-nats/v2/pkg/nats"
	"github.com/nats-io/nats.go"
)

// withManualAck has the line that docs/transports.md asks of every NATS subscriber.
func withManualAck(config wmnats.SubscriberConfig) wmnats.SubscriberConfig {
	config.JetStream.SubscribeOptions = []nats.SubOpt{nats.ManualAck()}
	return config
}
