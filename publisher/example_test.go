package publisher_test

import (
	"errors"
	"fmt"
	"log"
	"time"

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

func ExampleSetProperties() {
	msg := message.NewMessage("", []byte(`{"cents":1200}`))
	err := publisher.SetProperties(msg, publisher.Properties{
		RoutingKey:  "order.eu",
		Type:        "order.placed",
		ContentType: "application/json",
		Expiration:  time.Hour,
	})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(publisher.PropertiesOf(msg.Copy()).RoutingKey)
	// Output: order.eu
}
