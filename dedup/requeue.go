package dedup

import "github.com/ThreeDotsLabs/watermill/message"

// Metadata that Watermill's PoisonQueue writes when it swallows an error. Park
// writes it too.
const (
	poisonReason     = "reason_poisoned"
	poisonTopic      = "topic_poisoned"
	poisonHandler    = "handler_poisoned"
	poisonSubscriber = "subscriber_poisoned"
)

// The name of the handler that Watermill's Requeuer adds to a router, and the
// metadata in which it counts a message's passes.
const (
	requeuerName    = "requeuer"
	requeuerRetries = "_watermill_requeuer_retries"
)

// parkedTopic is the metadata in which Park names its own topic.
const parkedTopic = "topic_parked"

// awaitsRequeue reports whether msg has failed, and is now with the Requeuer or with
// a reader of Park's topic. It comes there after every failure, so no record may stop it.
func awaitsRequeue(msg *message.Message) bool {
	if topic := msg.Metadata[parkedTopic]; topic != "" && topic == message.SubscribeTopicFromCtx(msg.Context()) {
		return failedElsewhere(msg)
	}
	failed := msg.Metadata[requeuerRetries] != "" || msg.Metadata[poisonReason] != ""
	return failed && message.HandlerNameFromCtx(msg.Context()) == requeuerName
}

// failedElsewhere reports whether msg was poisoned on a topic other than the one that
// it now comes from. Its handler may be a relay, which must see it after every failure,
// or one that has done its work and must not do it again. Nothing tells which.
func failedElsewhere(msg *message.Message) bool {
	poisonedOn := msg.Metadata[poisonTopic]
	return poisonedOn != "" && poisonedOn != message.SubscribeTopicFromCtx(msg.Context())
}

// requeueWatch notices that a handler succeeded only in sending its message on
// for another try: an inner PoisonQueue or Park took it, or the handler is a
// Requeuer. The work is not done, and the same ID may come again.
//
// A message replayed from the poison queue already carries the metadata, and
// may fail again with the very same words. So the subscriber's name is taken off
// while the handler runs; if it is back afterwards, a PoisonQueue wrote it.
type requeueWatch struct {
	reason, subscriber, retries string
	hadReason, hadSubscriber    bool
}

func watchRequeue(msg *message.Message) (w requeueWatch) {
	w.retries = msg.Metadata[requeuerRetries]
	w.reason, w.hadReason = msg.Metadata[poisonReason]
	w.subscriber, w.hadSubscriber = msg.Metadata[poisonSubscriber]
	if w.hadSubscriber { // Other messages' metadata is never written to.
		delete(msg.Metadata, poisonSubscriber)
	}
	return w
}

// end restores the metadata, and reports whether the message was sent on.
func (w requeueWatch) end(msg *message.Message) bool {
	reason, hasReason := msg.Metadata[poisonReason]
	_, written := msg.Metadata[poisonSubscriber]
	if w.hadSubscriber && !written && hasReason {
		msg.Metadata[poisonSubscriber] = w.subscriber
	}
	retries := msg.Metadata[requeuerRetries]
	poisoned := hasReason && (written || !w.hadReason || reason != w.reason)
	requeued := retries != "" && retries != w.retries // A handler may drop the count from a message that it forwards.
	return poisoned || requeued
}
