// Command requestreply charges an order through Watermill's request-reply
// component. It asks twice: the order is charged once, and both calls get the receipt.
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/watermilldedup/watermill-dedup/consumer"
	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/memstore"
)

const commandQueue = "charges"

type charge struct {
	Order string
	Cents int
}

type receipt struct{ Number string }

func main() {
	url := flag.String("amqp", "amqp://guest:guest@localhost:5672/", "RabbitMQ's URL")
	flag.Parse()
	if err := run(*url); err != nil {
		log.Fatal(err)
	}
}

func run(url string) error {
	ctx, stop := context.WithTimeout(context.Background(), time.Minute)
	defer stop()
	guard, err := dedup.New(memstore.New(memstore.Config{}), dedup.Config{Namespace: "billing"})
	if err != nil {
		return err
	}
	defer guard.Close()
	link, err := connect(ctx, url)
	if err != nil {
		return err
	}
	defer link.close()
	c, err := consumer.New(consumer.Config{URL: url, Guard: guard})
	if err != nil {
		return err
	}
	serve(c, guard, link.backend, func(_ context.Context, cmd charge) (receipt, error) {
		fmt.Println("charged", cmd.Order)
		return receipt{Number: "R-" + cmd.Order}, nil
	})

	group, running := errgroup.WithContext(ctx)
	group.Go(func() error { return c.Run(running) })
	group.Go(func() error {
		defer stop()
		select {
		case <-c.Ready():
		case <-running.Done():
			return running.Err()
		}
		for range 2 {
			got, err := link.call(running, charge{Order: "1001", Cents: 1200})
			if err != nil {
				return err
			}
			fmt.Println("receipt", got.Number)
		}
		return nil
	})
	return group.Wait()
}
