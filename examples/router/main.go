// Command router adds dedup to an ordinary Watermill router. It needs no server.
package main

import (
	"context"
	"fmt"
	"log"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/memstore"
)

func main() {
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

func run() error {
	bus := gochannel.NewGoChannel(gochannel.Config{BlockPublishUntilSubscriberAck: true}, watermill.NopLogger{})
	router, err := message.NewRouter(message.RouterConfig{}, watermill.NopLogger{})
	if err != nil {
		return err
	}

	store := memstore.New(memstore.Config{}) // or redisstore.New(client, redisstore.Config{})
	guard, err := dedup.New(store, dedup.Config{Namespace: "billing"})
	if err != nil {
		return err
	}
	defer guard.Close()
	router.AddMiddleware(guard.Middleware)

	router.AddConsumerHandler("charge", "orders", bus, func(msg *message.Message) error {
		fmt.Println("charged", msg.UUID)
		return nil
	})
	go func() {
		defer router.Close()
		<-router.Running()
		for _, id := range []string{"order-1", "order-1", "order-2"} {
			if err := bus.Publish("orders", message.NewMessage(id, nil)); err != nil {
				log.Print(err)
			}
		}
	}()
	return router.Run(context.Background())
}
