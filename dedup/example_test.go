package dedup_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/memstore"
)

func newGuard() *dedup.Guard {
	guard, err := dedup.New(memstore.New(memstore.Config{}), dedup.Config{Namespace: "billing"})
	if err != nil {
		log.Fatal(err)
	}
	return guard
}

func ExampleGuard_MiddlewareWith() {
	guard := newGuard()
	defer guard.Close()

	byOrder := guard.MiddlewareWith(dedup.MiddlewareConfig{
		Scope:     "charge",
		Key:       dedup.KeyFromJSON("order.id"),
		Retention: 7 * 24 * time.Hour,
	})

	handler := byOrder(func(msg *message.Message) ([]*message.Message, error) {
		fmt.Println("charged by", msg.UUID)
		return nil, nil
	})
	for _, id := range []string{"first", "second"} {
		_, _ = handler(message.NewMessage(id, []byte(`{"order": {"id": 7}}`)))
	}
	// Output: charged by first
}

func ExampleGuard_Park() {
	guard, publisher := newGuard(), gochannel.NewGoChannel(gochannel.Config{}, nil)
	defer guard.Close()
	router, err := message.NewRouter(message.RouterConfig{}, nil)
	if err != nil {
		log.Panic(err)
	}
	defer router.Close()

	park, err := guard.Park(publisher, "orders_parked")
	if err != nil {
		log.Panic(err)
	}
	router.AddMiddleware(guard.Middleware, park)

	router.AddConsumerHandler("charge", "orders", publisher, func(*message.Message) error {
		return dedup.Permanent(errors.New("no such card"))
	})
	parked, _ := publisher.Subscribe(context.Background(), "orders_parked")
	go func() { _ = router.Run(context.Background()) }()
	<-router.Running()
	_ = publisher.Publish("orders", message.NewMessage("order-1", nil))
	msg := <-parked
	fmt.Println(msg.UUID, msg.Metadata.Get("reason_poisoned"))
	// Output: order-1 no such card
}

func ExampleMiddlewareConfig_broadcast() {
	guard, bus := newGuard(), gochannel.NewGoChannel(gochannel.Config{BlockPublishUntilSubscriberAck: true}, nil)
	defer guard.Close()

	for _, replica := range []string{"web-0", "web-1"} {
		router, err := message.NewRouter(message.RouterConfig{}, nil)
		if err != nil {
			log.Panic(err)
		}
		defer router.Close()
		handler := router.AddConsumerHandler("refresh", "prices", bus, func(*message.Message) error {
			fmt.Println(replica, "refreshed")
			return nil
		})
		handler.AddMiddleware(guard.MiddlewareWith(dedup.MiddlewareConfig{Scope: "refresh@" + replica}))
		go func() { _ = router.Run(context.Background()) }()
		<-router.Running()
	}
	_ = bus.Publish("prices", message.NewMessage("change-1", nil), message.NewMessage("change-1", nil))
	// Unordered output:
	// web-0 refreshed
	// web-1 refreshed
}

func ExampleGuard_Do() {
	guard, ctx := newGuard(), context.Background()
	defer guard.Close()

	for range 2 {
		result, err := guard.Do(ctx, dedup.Call{Scope: "invoices", Key: "2027-01"},
			func(context.Context) ([]byte, error) {
				return []byte("sent 12 invoices"), nil
			})
		fmt.Println(string(result.Data), result.Replayed, err)
	}
	// Output:
	// sent 12 invoices false <nil>
	// sent 12 invoices true <nil>
}

func ExampleGuard_Lock() {
	guard, ctx := newGuard(), context.Background()
	defer guard.Close()

	err := guard.Lock(ctx, dedup.Call{Key: "account-7", Wait: 2 * time.Second}, func(context.Context) error {
		fmt.Println("nobody else is in account 7")
		return nil
	})
	fmt.Println(err)
	// Output:
	// nobody else is in account 7
	// <nil>
}

func ExampleVerdictOf() {
	errNotShipped, errThrottled, errNoSuchCard := errors.New("not shipped"), errors.New("throttled"), errors.New("no such card")
	explain := func(err error) error {
		switch {
		case errors.Is(err, errNotShipped):
			return dedup.Defer(err, time.Hour)
		case errors.Is(err, errThrottled):
			return dedup.RetryAfter(err, 90*time.Second)
		case errors.Is(err, errNoSuchCard):
			return dedup.Permanent(err)
		}
		return err
	}
	verdict := dedup.VerdictOf(fmt.Errorf("charge: %w", explain(errNotShipped)))
	fmt.Println(verdict.Kind == dedup.VerdictDefer, verdict.Delay)
	// Output: true 1h0m0s
}
