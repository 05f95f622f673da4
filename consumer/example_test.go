package consumer_test

import (
	"context"
	"fmt"
	"log"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill-amqp/v2/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/watermilldedup/watermill-dedup/consumer"
	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/memstore"
	"github.com/watermilldedup/watermill-dedup/publisher"
)

func Example() {
	url := broker().URL() // amqp://user:password@host:5672/
	guard, err := dedup.New(memstore.New(memstore.Config{}), dedup.Config{Namespace: "mail"})
	check(err)
	defer guard.Close()
	c, err := consumer.New(consumer.Config{URL: url, Guard: guard})
	check(err)

	ctx, stop := context.WithCancel(context.Background())
	sendReceipt := func(msg *message.Message) error {
		fmt.Println("receipt for", msg.UUID)
		stop()
		return nil
	}
	c.HandleQueue(consumer.Queue{
		Name:        "receipts",
		Bindings:    []consumer.Binding{{Exchange: "shop", Key: "order.paid"}},
		Concurrency: 8,
	}, sendReceipt)

	go func() {
		<-c.Ready()
		p, err := publisher.New(publisher.Config{URL: url, Exchange: "shop"})
		check(err)
		defer p.Close()
		check(p.Publish("order.paid", message.NewMessage("1001", nil), message.NewMessage("1001", nil)))
	}()
	fmt.Println(c.Run(ctx))
	// Output:
	// receipt for 1001
	// <nil>
}

func ExampleMarshaler() {
	url := broker().URL()

	config := amqp.NewDurableQueueConfig(url)
	config.Marshaler = consumer.Marshaler{}
	subscriber, err := amqp.NewSubscriber(config, watermill.NopLogger{})

	check(err)
	fmt.Println(subscriber.Close())
	// Output: <nil>
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
