package dedup

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"strings"
	"time"
	"unicode"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/watermilldedup/watermill-dedup/internal/usercode"
)

// maxReason is the most bytes of an error that a parked message carries.
const maxReason = 1024

// Park returns middleware that publishes each message that fails permanently to
// topic, and acks it once that has succeeded. It leaves every other error alone.
//
// The copy has the same ID and payload, and the metadata of Watermill's
// PoisonQueue: the reason, the topic and the handler. Its key is released, so it
// runs if it is sent again. A handler of topic runs unguarded, as one ID may be
// parked many times.
//
// Add it before or after [Guard.Middleware]. Messages that the Guard itself
// refuses, as with [ErrConflict], go to the Park before it, or else to the Guard's
// only Park.
func (g *Guard) Park(publisher message.Publisher, topic string) (message.HandlerMiddleware, error) {
	if publisher == nil || topic == "" {
		return nil, errors.New("dedup: Park needs a publisher and a topic")
	}
	p := &parker{layer: g.layer, publisher: publisher, topic: topic}
	g.mu.Lock()
	defer g.mu.Unlock()
	g.parkers = append(g.parkers, p)
	return p.middleware, nil
}

type parker struct {
	layer     *Layer
	publisher message.Publisher
	topic     string
}

// parkKey finds the message for which a Park further out is waiting.
type parkKey struct{}

func parksFurtherOut(msg *message.Message) bool { return msg.Context().Value(parkKey{}) == msg }

func (p *parker) middleware(h message.HandlerFunc) message.HandlerFunc {
	return func(msg *message.Message) ([]*message.Message, error) {
		msg.SetContext(context.WithValue(msg.Context(), parkKey{}, msg))
		outputs, err := h(msg)
		err = usercode.Error(err)
		if !IsPermanent(err) || nacked(msg) { // A nacked message comes back, parked or not.
			return outputs, err
		}
		return nil, p.park(msg, err)
	}
}

// parkRefused parks a message that the Guard refuses for good. Such a message
// never reaches a Park that was added after the Guard. It returns err if there is
// no one Park to turn to, or if the subscriber or a Park further out will do it.
func (g *Guard) parkRefused(pass *Pass, err error) error {
	if !IsPermanent(err) || pass.wait.hook != nil || parksFurtherOut(pass.Message) {
		return err
	}
	g.mu.Lock()
	parkers := g.parkers
	g.mu.Unlock()
	if len(parkers) != 1 {
		return err
	}
	return parkers[0].park(pass.Message, err)
}

// park returns nil once msg is in the topic.
func (p *parker) park(msg *message.Message, cause error) error {
	ctx := msg.Context()
	id := ID{Namespace: p.layer.config.Namespace, Scope: message.HandlerNameFromCtx(ctx), Key: msg.UUID[:min(len(msg.UUID), MaxKey)]}
	marks := message.Metadata{
		poisonReason:     reasonOf(cause),
		poisonTopic:      message.SubscribeTopicFromCtx(ctx),
		poisonHandler:    id.Scope,
		poisonSubscriber: message.SubscriberNameFromCtx(ctx),
	}
	parked := msg.Copy()
	parked.Metadata.Set(parkedTopic, p.topic)
	parked.SetContext(context.WithoutCancel(ctx)) // An inner Timeout leaves it cancelled.
	maps.Copy(parked.Metadata, marks)
	if err := usercode.Call(func() error { return p.publisher.Publish(p.topic, parked) }); err != nil {
		time.Sleep(minHold) // No Guard may be further out to space the redeliveries.
		return RetryAfter(fmt.Errorf("dedup: cannot park the message in %q: %w; it failed with: %w", p.topic, err, cause), 0)
	}

	// The marks tell a Guard further out that the work is not done.
	if msg.Metadata == nil {
		msg.Metadata = message.Metadata{}
	}
	maps.Copy(msg.Metadata, marks)
	p.layer.config.Logger.WarnContext(ctx, "dedup: a message was parked",
		"namespace", id.Namespace, "scope", id.Scope, "id", id.Key, "topic", p.topic, "error", cause)
	p.layer.Observe(ctx, Event{ID: id, Outcome: DeadLettered, Err: cause})
	return nil
}

// reasonOf returns err as one short line of valid text, which fits any broker's header.
func reasonOf(err error) string {
	text := err.Error()
	text = strings.ToValidUTF8(text[:min(len(text), maxReason)], "?")
	return strings.Map(func(r rune) rune {
		if unicode.IsControl(r) {
			return ' '
		}
		return r
	}, text)
}
