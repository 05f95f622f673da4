// Package delayed keeps a delay of Watermill's from being lost with the context
// that holds it.
package delayed

import (
	"context"
	"maps"
	"time"

	"github.com/ThreeDotsLabs/watermill/components/delay"
	"github.com/ThreeDotsLabs/watermill/message"
)

// Stamp writes the delay that delay.WithContext left in the context of msg into
// its metadata, where it survives being stored or sent. It changes nothing if the
// context has no delay, or if msg is nil.
//
// As in Watermill, a delay that is already in the metadata wins, but only while it
// lasts. One that is over was most likely copied from a handler's input, and must
// not cancel the delay that the handler asked for.
func Stamp(msg *message.Message) {
	if msg == nil || msg.Context() == context.Background() {
		return
	}
	asked := metadataOf(msg.Context())
	if len(asked) == 0 || pending(msg.Metadata) {
		return
	}
	// The map is replaced, as outputs may share theirs with the input or each other.
	stamped := make(message.Metadata, len(msg.Metadata)+len(asked))
	maps.Copy(stamped, msg.Metadata)
	maps.Copy(stamped, asked)
	msg.Metadata = stamped
}

func pending(metadata message.Metadata) bool {
	due, err := time.Parse(time.RFC3339, metadata[delay.DelayedUntilKey])
	return err == nil && due.After(time.Now())
}

// stamper is the only way to read a delay from a context, as Watermill keeps the
// key to itself. Neither making it nor publishing to it can fail.
var stamper, _ = delay.NewPublisher(nowhere{}, delay.PublisherConfig{AllowNoDelay: true})

// metadataOf returns the delay in ctx as metadata, which is empty if there is none.
func metadataOf(ctx context.Context) message.Metadata {
	blank := &message.Message{Metadata: message.Metadata{}}
	blank.SetContext(ctx)
	_ = stamper.Publish("", blank)
	return blank.Metadata
}

type nowhere struct{}

func (nowhere) Publish(string, ...*message.Message) error { return nil }
func (nowhere) Close() error                              { return nil }
