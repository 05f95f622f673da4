package consumer

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/watermilldedup/watermill-dedup/dedup"
)

// ErrUnknownType means that none of a queue's [Handlers] is for a message. It is
// permanent, so the message is parked.
var ErrUnknownType = dedup.Permanent(errors.New("no handler takes the message"))

// Handlers has a handler for each type of message that a queue carries. Names are
// matched exactly. The one named "" takes the messages that have no name.
type Handlers map[string]message.NoPublishHandlerFunc

// ByType returns a handler that chooses one of handlers by the type property of a
// message's [Delivery]. If there is none, the error is [ErrUnknownType].
func ByType(handlers Handlers) message.NoPublishHandlerFunc {
	return handlers.by("type", func(msg *message.Message) string { return DeliveryOf(msg).Type })
}

// ByRoutingKey is [ByType] for the routing key by which a message first came.
func ByRoutingKey(handlers Handlers) message.NoPublishHandlerFunc {
	return handlers.by("routing key", func(msg *message.Message) string { return DeliveryOf(msg).RoutingKey })
}

// ByName is [ByType] for a name that nameOf finds. The NameFromMessage method of
// each of Watermill's CQRS marshalers serves as nameOf.
func ByName(nameOf func(*message.Message) string, handlers Handlers) message.NoPublishHandlerFunc {
	return handlers.by("name", nameOf)
}

// by returns nil if a handler is missing, so that Run reports that at the start.
func (h Handlers) by(what string, nameOf func(*message.Message) string) message.NoPublishHandlerFunc {
	handlers := maps.Clone(h)
	names := slices.Sorted(maps.Keys(handlers))
	if nameOf == nil || len(names) == 0 || slices.ContainsFunc(names, func(name string) bool { return handlers[name] == nil }) {
		return nil
	}
	return func(msg *message.Message) error {
		name := nameOf(msg)
		handler, known := handlers[name]
		if !known {
			return fmt.Errorf("%w: its %s is %.80q, and the handlers are for %q", ErrUnknownType, what, name, names)
		}
		return handler(msg)
	}
}
