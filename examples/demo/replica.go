package main

import (
	"context"
	"encoding/json"
	"errors"
	"log/slog"
	"net/http"
	"os"
	"time"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/redis/go-redis/v9"
	"golang.org/x/sync/errgroup"

	"github.com/watermilldedup/watermill-dedup/consumer"
	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/dedupprom"
	"github.com/watermilldedup/watermill-dedup/dedup/redisstore"
	"github.com/watermilldedup/watermill-dedup/publisher"
)

// runReplica consumes all three queues until ctx ends. Its ledger is a queue of
// the sender's.
func runReplica(ctx context.Context, amqpURL, redisURL, listen string) error {
	options, err := redis.ParseURL(redisURL)
	if err != nil {
		return errors.New("-redis is not a Redis URL")
	}
	client := redis.NewClient(options)
	defer client.Close()
	observer, err := dedupprom.New(prometheus.DefaultRegisterer)
	if err != nil {
		return err
	}
	guard, err := dedup.New(redisstore.New(client, redisstore.Config{}), dedup.Config{Namespace: "demo", Retention: time.Hour, Observer: observer})
	if err != nil {
		return err
	}
	defer guard.Close()
	ledger, err := publisher.New(publisher.Config{URL: amqpURL, AllowUnroutable: true, Observer: observer})
	if err != nil {
		return err
	}
	defer ledger.Close()

	s := shop{
		first: func(ctx context.Context, key string) (bool, error) {
			return client.SetNX(ctx, key, 1, time.Hour).Result()
		},
		write: func(order *message.Message, queue, what string) error {
			text, _ := json.Marshal(line{queue, order.UUID, what})
			return ledger.Publish(order.Metadata.Get("ledger"), message.NewMessage("", text))
		},
	}
	log := slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelError})) // the failures are planned
	orders, err := consumer.New(consumer.Config{URL: amqpURL, Guard: guard, Logger: log, OuterMiddleware: []message.HandlerMiddleware{s.countAcks}})
	if err != nil {
		return err
	}
	orders.Handle(ours, s.charge(ours))

	// The rivals get the same transport and retries, so that only the dedup differs.
	subscriber, err := consumer.NewSubscriber(consumer.Config{URL: amqpURL, Logger: log})
	if err != nil {
		return err
	}
	defer subscriber.Close()
	rivals, err := message.NewRouter(message.RouterConfig{}, watermill.NopLogger{})
	if err != nil {
		return err
	}
	s.addRivals(rivals, subscriber)

	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return orders.Run(ctx) })
	group.Go(func() error { return rivals.Run(ctx) })
	group.Go(func() error { return serveOnce(ctx, listen, orders.Ready(), rivals.Running()) })
	return group.Wait()
}

// serveOnce serves health and metrics, once everything is ready.
func serveOnce(ctx context.Context, listen string, ready ...<-chan struct{}) error {
	for _, c := range ready {
		select {
		case <-c:
		case <-ctx.Done():
			return nil
		}
	}
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.Handler())
	mux.HandleFunc("GET /healthz", func(http.ResponseWriter, *http.Request) {})
	server := &http.Server{Addr: listen, Handler: mux, ReadHeaderTimeout: 5 * time.Second}
	context.AfterFunc(ctx, func() { _ = server.Close() })
	if err := server.ListenAndServe(); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}
