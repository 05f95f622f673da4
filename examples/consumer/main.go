// Command consumer charges each order in the queue "orders" once.
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"syscall"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/redis/go-redis/v9"

	"github.com/watermilldedup/watermill-dedup/consumer"
	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/redisstore"
)

func main() {
	url := flag.String("amqp", "amqp://guest:guest@localhost:5672/", "RabbitMQ's URL")
	redisAddr := flag.String("redis", "localhost:6379", "Redis's address")
	flag.Parse()
	if err := run(*url, *redisAddr); err != nil {
		log.Fatal(err)
	}
}

func run(url, redisAddr string) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	client := redis.NewClient(&redis.Options{Addr: redisAddr})
	defer client.Close()

	guard, err := dedup.New(redisstore.New(client, redisstore.Config{}), dedup.Config{Namespace: "billing"})
	if err != nil {
		return err
	}
	defer guard.Close()

	c, err := consumer.New(consumer.Config{URL: url, Guard: guard})
	if err != nil {
		return err
	}
	c.Handle("orders", func(msg *message.Message) error {
		return charge(msg.Payload, dedup.StableKey(msg.Context()))
	})
	return c.Run(ctx) // drains and returns once ctx ends
}

// charge stands for a call to a payment provider.
func charge(order []byte, idempotencyKey string) error {
	_, err := fmt.Printf("charged %q with the key %s\n", order, idempotencyKey)
	return err
}
