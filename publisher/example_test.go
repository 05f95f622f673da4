package publisher_test

import (
	"errors"
	"fmt"
	"log"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/watermilldedup/watermill-dedup/publisher"
)

func Example() {
	url := broker().URL() // amqp://user:password@host:5672/
	p, err := publisher.New(publisher.Config{URL: url})
	if err != nil {
		log.Fatal(err)
	}
	defer p.Close()

	order := message.NewMessage(publisher.StableID("order-placed", "1001"), []byte("a book"))
	err = p.Publish("no-such-queue", order)
	fmt.Println(errors.Is(err, publisher.ErrUnroutable))
	// Output: true
}
