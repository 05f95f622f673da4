// Command order handles each account's messages in the queue "ledger" in sequence.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"os/signal"
	"syscall"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/watermilldedup/watermill-dedup/consumer"
	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/memstore"
)

func main() {
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

func run() error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	store := memstore.New(memstore.Config{}) // Several replicas need a store that they share.
	guard, err := dedup.New(store, dedup.Config{Namespace: "bank"})
	if err != nil {
		return err
	}
	defer guard.Close()

	c, err := consumer.New(consumer.Config{URL: os.Getenv("AMQP_URL"), Guard: guard})
	if err != nil {
		return err
	}
	c.HandleQueue(consumer.Queue{
		Name:    "ledger",
		OrderBy: dedup.KeyFromHeader("account"),
	}, post)
	return c.Run(ctx)
}

func post(msg *message.Message) error {
	_, err := fmt.Printf("account %s: %s\n", msg.Metadata.Get("account"), msg.Payload)
	return err
}
