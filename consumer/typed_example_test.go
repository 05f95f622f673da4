package consumer_test

import (
	"context"
	"fmt"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/watermilldedup/watermill-dedup/consumer"
	"github.com/watermilldedup/watermill-dedup/publisher"
)

type OrderPlaced struct{ Cents int }

type OrderCancelled struct{ Reason string }

func ExampleByType() {
	handler := consumer.ByType(consumer.Handlers{
		"order.placed": consumer.JSON(func(_ context.Context, order OrderPlaced) error {
			fmt.Println("charged", order.Cents)
			return nil
		}),
		"order.cancelled": consumer.JSON(func(_ context.Context, order OrderCancelled) error {
			fmt.Println("cancelled:", order.Reason)
			return nil
		}),
	})

	// Consumer.Handle and consumertest.New take the handler. Here it is called directly.
	for _, payload := range []string{`{"cents":1200}`, `{"cents":"12.00"}`} {
		msg := message.NewMessage("order-1", []byte(payload))
		_ = publisher.SetProperties(msg, publisher.Properties{Type: "order.placed"})
		consumer.SetDelivery(msg, consumer.Delivery{})
		if err := handler(msg); err != nil {
			fmt.Println(err)
		}
	}
	// Output:
	// charged 1200
	// the payload cannot be decoded as consumer_test.OrderPlaced: a JSON string does not fit int in the field "Cents"
}
