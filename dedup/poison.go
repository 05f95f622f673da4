package dedup

import (
	"strings"
	"unsafe"

	"github.com/ThreeDotsLabs/watermill/message"
)

// The metadata that Watermill's PoisonQueue writes when it swallows an error.
const (
	poisonReason  = "reason_poisoned"
	poisonHandler = "handler_poisoned"
)

// poisonWatch notices that an inner PoisonQueue took a message.
//
// A message replayed from the poison queue already carries the metadata, and
// may fail again with the very same words. So the values are swapped for equal
// copies before the handler runs, and compared by address afterwards.
type poisonWatch struct {
	marked          bool
	reason, handler string
}

func watchPoison(msg *message.Message) poisonWatch {
	reason, marked := msg.Metadata[poisonReason]
	if !marked {
		return poisonWatch{}
	}
	watch := poisonWatch{marked: true, reason: strings.Clone(reason), handler: strings.Clone(msg.Metadata[poisonHandler])}
	msg.Metadata[poisonReason] = watch.reason
	if watch.handler != "" {
		msg.Metadata[poisonHandler] = watch.handler
	}
	return watch
}

func (w poisonWatch) happened(msg *message.Message) bool {
	reason, marked := msg.Metadata[poisonReason]
	handler, named := msg.Metadata[poisonHandler]
	return marked && (!w.marked || rewritten(w.reason, reason) || named && rewritten(w.handler, handler))
}

func rewritten(before, after string) bool {
	return before != after || before != "" && unsafe.StringData(before) != unsafe.StringData(after)
}
