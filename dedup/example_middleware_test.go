package dedup_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"

	"github.com/watermilldedup/watermill-dedup/dedup"
)

func ExampleGuard_Middleware_withWatermillsMiddleware() {
	guard, bus := newGuard(), gochannel.NewGoChannel(gochannel.Config{}, nil)
	defer guard.Close()
	router, err := message.NewRouter(message.RouterConfig{}, nil)
	if err != nil {
		log.Panic(err)
	}
	defer router.Close()
	park, err := guard.Park(bus, "orders_parked")
	if err != nil {
		log.Panic(err)
	}

	retry := middleware.Retry{
		MaxRetries:          3,
		ResetContextOnRetry: true,
		ShouldRetry: func(params middleware.RetryParams) bool {
			return dedup.VerdictOf(params.Err).Kind == dedup.VerdictRetry
		},
	}
	router.AddMiddleware(guard.Middleware, park, retry.Middleware, middleware.Timeout(time.Minute), middleware.Recoverer)

	// The plain error is retried, and the permanent one is not.
	runs := 0
	router.AddConsumerHandler("charge", "orders", bus, func(*message.Message) error {
		runs++
		if runs == 1 {
			return errors.New("the bank is busy")
		}
		return dedup.Permanent(errors.New("no such card"))
	})
	parked, _ := bus.Subscribe(context.Background(), "orders_parked")
	go func() { _ = router.Run(context.Background()) }()
	<-router.Running()
	_ = bus.Publish("orders", message.NewMessage("order-1", nil))
	msg := <-parked
	fmt.Println(msg.UUID, "was parked after", runs, "runs")
	// Output: order-1 was parked after 2 runs
}
