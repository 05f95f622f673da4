package main

import (
	"context"
	"sync"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/memstore"
)

func runInMemory(ctx context.Context, orders int) error {
	guard, err := dedup.New(memstore.New(memstore.Config{}), dedup.Config{Namespace: "demo"})
	if err != nil {
		return err
	}
	defer guard.Close()
	router, err := message.NewRouter(message.RouterConfig{}, watermill.NopLogger{})
	if err != nil {
		return err
	}
	defer router.Close()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	var seen sync.Map
	ledger := make(chan line, 1024)
	s := shop{
		first: func(_ context.Context, key string) (bool, error) {
			_, loaded := seen.LoadOrStore(key, true)
			return !loaded, nil
		},
		write: func(order *message.Message, queue, what string) error {
			select {
			case ledger <- line{queue, order.UUID, what}:
			case <-ctx.Done():
			}
			return nil
		},
	}
	bus := gochannel.NewGoChannel(gochannel.Config{}, watermill.NopLogger{})
	s.addRivals(router, bus)
	router.AddConsumerHandler(ours, ours, bus, s.charge(ours)).AddMiddleware(guard.Middleware)

	stopped := make(chan error, 1)
	go func() { stopped <- router.Run(ctx) }()
	select {
	case err := <-stopped:
		return err
	case <-router.Running():
		return run(ctx, orders, "order", bus, ledger)
	}
}
