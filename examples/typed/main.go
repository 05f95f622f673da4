// Command typed gives a typed handler a good payload and a bad one. It needs no server.
package main

import (
	"context"
	"fmt"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/watermilldedup/watermill-dedup/consumer"
)

type orderPlaced struct{ Cents int }

func main() {
	handler := consumer.JSON(func(_ context.Context, order orderPlaced) error {
		fmt.Println("charged", order.Cents)
		return nil
	})

	// A service would pass the handler to c.Handle("orders", handler).
	for _, payload := range []string{`{"cents":1200}`, `{"cents":"12.00"}`} {
		if err := handler(message.NewMessage("order-1", []byte(payload))); err != nil {
			fmt.Println(err)
		}
	}
}
