package consumer_test

import (
	"context"
	"encoding/json"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"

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

func newConsumer() *consumer.Consumer {
	guard, err := dedup.New(memstore.New(memstore.Config{}), dedup.Config{Namespace: "billing"})
	check(err)
	c, err := consumer.New(consumer.Config{URL: broker().URL(), Guard: guard})
	check(err)
	return c
}

func ExampleConsumer_Health() {
	c, mux := newConsumer(), http.NewServeMux()
	c.Handle("orders", func(*message.Message) error { return nil })

	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		if err := c.Health(); err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
		}
	})

	response := httptest.NewRecorder()
	mux.ServeHTTP(response, httptest.NewRequest(http.MethodGet, "/readyz", nil))
	fmt.Print(response.Code, " ", response.Body)
	// Output: 503 consumer: queue "orders": not connected to the broker: the consumer is not running
}

func ExampleConsumer_Definitions() {
	c := newConsumer()
	c.Handle("orders", func(*message.Message) error { return nil })

	definitions, err := c.Definitions()

	check(err)
	var parsed struct{ Queues []struct{ Name string } }
	check(json.Unmarshal(definitions, &parsed))
	for _, queue := range parsed.Queues {
		fmt.Println(queue.Name)
	}
	// Output:
	// orders
	// orders.dead
	// orders.dedup.due
	// orders.dedup.suspect
	// orders.dedup.wait.1s
	// orders.dedup.wait.5s
	// orders.dedup.wait.30s
	// orders.dedup.wait.2m0s
	// orders.dedup.wait.10m0s
	// orders.dedup.wait.6h0m0s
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
