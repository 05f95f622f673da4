// Command cqrs sends commands and events with Watermill's CQRS buses, and handles
// them with typed handlers. It sends one command twice, which takes effect once.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"time"

	"github.com/ThreeDotsLabs/watermill/components/cqrs"
	"golang.org/x/sync/errgroup"

	"github.com/watermilldedup/watermill-dedup/consumer"
	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/memstore"
	"github.com/watermilldedup/watermill-dedup/publisher"
)

// The commands, which share the queue "hotel.commands".
type (
	bookRoom      struct{ Booking, Room string }
	cancelBooking struct{ Booking string }
)

// The events, which share the queue "hotel.events".
type (
	roomBooked       struct{ Booking, Room string }
	bookingCancelled struct{ Booking string }
)

var marshaler = cqrs.JSONMarshaler{GenerateName: cqrs.StructName}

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
	p, err := publisher.New(publisher.Config{URL: url})
	if err != nil {
		return err
	}
	defer p.Close()
	commands, events, err := newBuses(p)
	if err != nil {
		return err
	}
	guard, err := dedup.New(memstore.New(memstore.Config{}), dedup.Config{Namespace: "hotel"})
	if err != nil {
		return err
	}
	defer guard.Close()
	c, err := consumer.New(consumer.Config{URL: url, Guard: guard, Ordered: true})
	if err != nil {
		return err
	}

	c.Handle("hotel.commands", consumer.ByName(marshaler.NameFromMessage, consumer.Handlers{
		"bookRoom": consumer.Decode(marshaler.Unmarshal, func(ctx context.Context, cmd *bookRoom) error {
			return events.Publish(ctx, roomBooked{Booking: cmd.Booking, Room: cmd.Room})
		}),
		"cancelBooking": consumer.Decode(marshaler.Unmarshal, func(ctx context.Context, cmd *cancelBooking) error {
			return events.Publish(ctx, bookingCancelled{Booking: cmd.Booking})
		}),
	}))
	c.Handle("hotel.events", consumer.ByType(consumer.Handlers{
		"roomBooked": consumer.JSON(func(_ context.Context, event roomBooked) error {
			fmt.Println("booked room", event.Room, "for", event.Booking)
			return nil
		}),
		"bookingCancelled": consumer.JSON(func(_ context.Context, event bookingCancelled) error {
			fmt.Println("cancelled", event.Booking)
			stop() // This is the last event of the example.
			return nil
		}),
	}))

	group, running := errgroup.WithContext(ctx)
	group.Go(func() error { return c.Run(running) })
	group.Go(func() error {
		select {
		case <-c.Ready():
		case <-running.Done():
			return running.Err()
		}
		book := bookRoom{Booking: "B-1", Room: "12"}
		return errors.Join(
			send(ctx, commands, "B-1", book),
			send(ctx, commands, "B-1", book),
			send(ctx, commands, "B-1", cancelBooking{Booking: "B-1"}),
		)
	})
	return group.Wait()
}
