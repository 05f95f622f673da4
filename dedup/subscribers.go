package dedup

import (
	"context"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
)

// watermill-nats gives a message up after 30 s, with no deadline in its context.
// Unless the subscription has nats.ManualAck, the NATS client then acks it, handled
// or not. So its messages are nacked in time, and a wait leaves most of that time
// to the handler. Both limits count from the message's arrival.
const (
	natsMaxWait = 10 * time.Second
	natsMaxHold = 25 * time.Second
)

func fromNATS(ctx context.Context) bool {
	return message.SubscriberNameFromCtx(ctx) == "nats.Subscriber"
}

// fromSQL reports whether the message is watermill-sql's, whose ack deadline is in
// its context. Once that has passed, the message has been taken back.
func fromSQL(ctx context.Context) bool {
	return message.SubscriberNameFromCtx(ctx) == "sql.Subscriber"
}
