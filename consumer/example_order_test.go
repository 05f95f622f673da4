package consumer_test

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/ThreeDotsLabs/watermill/components/delay"
	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/watermilldedup/watermill-dedup/consumer"
	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/memstore"
	"github.com/watermilldedup/watermill-dedup/publisher"
)

func ExampleQueue_orderBy() {
	runLedger(func(c *consumer.Consumer, post message.NoPublishHandlerFunc) {
		c.HandleQueue(consumer.Queue{
			Name:    "ledger",
			OrderBy: dedup.KeyFromHeader("account"),
		}, post)
	})
	// Output:
	// open
	// deposit
	// withdraw
	// remind
}

func ExampleQueue_partitions() {
	runLedger(func(c *consumer.Consumer, post message.NoPublishHandlerFunc) {
		c.HandleQueue(consumer.Queue{
			Name:       "ledger",
			OrderBy:    dedup.KeyFromHeader("account"),
			Partitions: 16,
		}, post)
	})
	// Output:
	// open
	// deposit
	// withdraw
	// remind
}

// runLedger sends one account's messages. The deposit fails once, and the withdrawal waits for it.
func runLedger(handle func(*consumer.Consumer, message.NoPublishHandlerFunc)) {
	url := broker().URL() // amqp://user:password@host:5672/
	guard, err := dedup.New(memstore.New(memstore.Config{}), dedup.Config{Namespace: "bank"})
	check(err)
	defer guard.Close()
	c, err := consumer.New(consumer.Config{URL: url, Guard: guard, RetryDelays: []time.Duration{100 * time.Millisecond}})
	check(err)

	ctx, stop := context.WithCancel(context.Background())
	handle(c, func(msg *message.Message) error {
		if msg.UUID == "deposit" && consumer.DeliveryOf(msg).Attempt == 1 {
			return errors.New("the bank is busy")
		}
		fmt.Println(msg.UUID)
		if msg.UUID == "remind" {
			stop()
		}
		return nil
	})

	go func() {
		<-c.Ready()
		p, err := publisher.New(publisher.Config{URL: url})
		check(err)
		defer p.Close()
		for _, id := range []string{"open", "deposit", "withdraw", "remind"} {
			msg := message.NewMessage(id, nil)
			msg.Metadata.Set("account", "42")
			if id == "remind" {
				delay.Message(msg, delay.For(time.Second))
			}
			check(p.Publish("ledger", msg))
		}
	}()
	check(c.Run(ctx))
}
