package main

import (
	"context"
	"errors"
	"strings"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
)

// The three ways to consume. Each has a queue of its name.
const (
	plain = "demo.plain"
	stock = "demo.deduplicator"
	ours  = "demo.orders"
)

var ways = []struct{ queue, title string }{{plain, "no dedup"}, {stock, "Watermill's Deduplicator"}, {ours, "watermill-dedup"}}

// What a consumer writes in the ledger.
const (
	charged = "charged" // the effect
	failed  = "failed"
	acked   = "acked"
)

// shop is the handler and its bookkeeping, the same for every way.
type shop struct {
	// first reports whether this is the first time that any replica asks about key.
	first func(ctx context.Context, key string) (bool, error)
	// write adds a line to the ledger, which is outside the dedup store.
	write func(order *message.Message, queue, what string) error
}

var errGateway = errors.New("the payment gateway timed out")

// charge charges an order. Every tenth fails the first time.
func (s shop) charge(queue string) message.NoPublishHandlerFunc {
	return func(order *message.Message) error {
		time.Sleep(time.Millisecond)
		if strings.HasSuffix(order.UUID, "0") {
			if first, err := s.first(order.Context(), queue+":failed:"+order.UUID); err != nil {
				return err
			} else if first {
				return errors.Join(errGateway, s.write(order, queue, failed))
			}
		}
		return s.write(order, queue, charged)
	}
}

// countAcks goes outside any dedup, to see the deliveries that it skips.
func (s shop) countAcks(h message.HandlerFunc) message.HandlerFunc {
	return func(order *message.Message) ([]*message.Message, error) {
		if _, err := h(order); err != nil {
			return nil, err
		}
		return nil, s.write(order, message.SubscribeTopicFromCtx(order.Context()), acked)
	}
}

// IsDuplicate makes shop the Deduplicator's repository, with the usual SET NX.
func (s shop) IsDuplicate(ctx context.Context, key string) (bool, error) {
	first, err := s.first(ctx, stock+":seen:"+key)
	return !first, err
}

// addRivals adds the two ways that ours is compared with.
func (s shop) addRivals(router *message.Router, from message.Subscriber) {
	deduplicator := &middleware.Deduplicator{
		KeyFactory: func(order *message.Message) (string, error) { return order.UUID, nil },
		Repository: s, Timeout: time.Minute,
	}
	router.AddMiddleware(s.countAcks)
	router.AddConsumerHandler(plain, plain, from, s.charge(plain))
	router.AddConsumerHandler(stock, stock, from, s.charge(stock)).AddMiddleware(deduplicator.Middleware)
}
