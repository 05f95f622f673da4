// Command publisher sends an order to the queue "orders", which the consumer
// example declares. Run it twice: the order has the same ID, and is charged once.
package main

import (
	"flag"
	"log"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/watermilldedup/watermill-dedup/publisher"
)

func main() {
	url := flag.String("amqp", "amqp://guest:guest@localhost:5672/", "RabbitMQ's URL")
	number := flag.String("order", "1001", "the order's number")
	flag.Parse()
	if err := run(*url, *number); err != nil {
		log.Fatal(err)
	}
}

func run(url, number string) error {
	p, err := publisher.New(publisher.Config{URL: url})
	if err != nil {
		return err
	}
	defer p.Close()

	order := message.NewMessage(publisher.StableID("order-placed", number), []byte(number))
	return p.Publish("orders", order) // nil means that the broker has it
}
