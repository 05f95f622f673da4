// Command definitions prints what a consumer of the queue "orders" declares. It needs no server.
package main

import (
	"fmt"
	"log"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/watermilldedup/watermill-dedup/consumer"
	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/memstore"
)

func main() {
	guard, err := dedup.New(memstore.New(memstore.Config{}), dedup.Config{Namespace: "billing"})
	check(err)
	defer guard.Close()
	c, err := consumer.New(consumer.Config{URL: "amqp://localhost:5672/", Guard: guard})
	check(err)
	c.Handle("orders", func(*message.Message) error { return nil })

	definitions, err := c.Definitions()
	check(err)
	fmt.Println(string(definitions))
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
