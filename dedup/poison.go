package dedup

import "github.com/ThreeDotsLabs/watermill/message"

// Metadata that Watermill's PoisonQueue writes when it swallows an error.
const (
	poisonReason     = "reason_poisoned"
	poisonSubscriber = "subscriber_poisoned"
)

// poisonWatch notices that an inner PoisonQueue took a message.
//
// A message replayed from the poison queue already carries the metadata, and
// may fail again with the very same words. So the subscriber's name is taken off
// while the handler runs; if it is back afterwards, a PoisonQueue wrote it.
type poisonWatch struct {
	reason, subscriber       string
	hadReason, hadSubscriber bool
}

func watchPoison(msg *message.Message) (w poisonWatch) {
	w.reason, w.hadReason = msg.Metadata[poisonReason]
	w.subscriber, w.hadSubscriber = msg.Metadata[poisonSubscriber]
	if w.hadSubscriber { // Other messages' metadata is never written to.
		delete(msg.Metadata, poisonSubscriber)
	}
	return w
}

// end restores the metadata, and reports whether the message was poisoned.
func (w poisonWatch) end(msg *message.Message) bool {
	reason, hasReason := msg.Metadata[poisonReason]
	_, written := msg.Metadata[poisonSubscriber]
	if w.hadSubscriber && !written && hasReason {
		msg.Metadata[poisonSubscriber] = w.subscriber
	}
	return hasReason && (written || !w.hadReason || reason != w.reason)
}
