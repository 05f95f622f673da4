// Command demo sends orders, with duplicates and failures, to three consumers:
// one with no dedup, one with Watermill's Deduplicator, and one with this
// library. It counts what each did, and fails if ours lost or doubled an order.
//
// With no flags it all runs in memory. With -amqp it runs on RabbitMQ, as the
// sender; with -redis too, as one of the consumer replicas.
package main

import (
	"context"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"
)

func main() {
	orders := flag.Int("orders", 1000, "how many orders to send, each twice")
	rounds := flag.Int("rounds", 1, "how many times to run, on RabbitMQ")
	pause := flag.Duration("pause", 10*time.Second, "the pause between rounds")
	amqpURL := flag.String("amqp", "", "send through the RabbitMQ at this URL")
	redisURL := flag.String("redis", "", "be a consumer replica, using the Redis at this URL")
	listen := flag.String("listen", "127.0.0.1:8080", "a replica's address for /healthz and /metrics")
	flag.Parse()
	if *orders < 1 || *orders > 100_000 || *redisURL != "" && *amqpURL == "" {
		fmt.Fprintln(os.Stderr, "demo: -orders must be between 1 and 100000, and -redis needs -amqp")
		os.Exit(2)
	}

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	var err error
	switch {
	case *redisURL != "":
		err = runReplica(ctx, *amqpURL, *redisURL, *listen)
	case *amqpURL != "":
		err = runSender(ctx, *amqpURL, *orders, *rounds, *pause)
	default:
		err = runInMemory(ctx, *orders)
	}
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "demo:", err)
		os.Exit(1)
	}
}
