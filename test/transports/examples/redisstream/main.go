// Command redisstream sends an order twice through a Redis stream, and charges it once.
package main

import (
	"context"
	"flag"
	"fmt"
	"log"

	"github.com/ThreeDotsLabs/watermill-redisstream/pkg/redisstream"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/redis/go-redis/v9"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/redisstore"
)

func main() {
	addr := flag.String("redis", "localhost:6379", "Redis's address")
	flag.Parse()
	connect := func() *redis.Client { return redis.NewClient(&redis.Options{Addr: *addr}) }

	publisher, err := redisstream.NewPublisher(redisstream.PublisherConfig{Client: connect()}, nil)
	check(err)
	for _, id := range []string{"order-1", "order-1", "order-2"} {
		check(publisher.Publish("orders", message.NewMessage(id, nil)))
	}

	guard, err := dedup.New(redisstore.New(connect(), redisstore.Config{}), dedup.Config{Namespace: "billing"})
	check(err)
	defer guard.Close()
	subscriber, err := redisstream.NewSubscriber(redisstream.SubscriberConfig{Client: connect(), ConsumerGroup: "billing"}, nil)
	check(err)
	router, err := message.NewRouter(message.RouterConfig{}, nil)
	check(err)
	router.AddMiddleware(guard.Middleware)
	router.AddConsumerHandler("charge", "orders", subscriber, func(msg *message.Message) error {
		fmt.Println("charged", msg.UUID)
		return nil
	})
	check(router.Run(context.Background()))
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
