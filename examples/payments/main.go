// Command payments is a small shop to start from, on PostgreSQL, Redis and
// RabbitMQ. README.md beside it says what guards each step.
//
// With -provider-only it is the stand-in for a payment provider instead.
package main

import (
	"context"
	"errors"
	"flag"
	"log"
	"log/slog"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"
)

type config struct {
	postgres, redis, amqp string
	provider, callback    string // URLs
	secret                string // shared with the provider
	node                  int64
	lockWait              time.Duration
}

func main() {
	var c config
	listen := flag.String("listen", "127.0.0.1:8080", "the address to serve on")
	providerOnly := flag.Bool("provider-only", false, "be the payment provider")
	flag.StringVar(&c.postgres, "postgres", "postgres://localhost/payments", "PostgreSQL's URL")
	flag.StringVar(&c.redis, "redis", "localhost:6379", "Redis's address")
	flag.StringVar(&c.amqp, "amqp", "amqp://guest:guest@localhost:5672/", "RabbitMQ's URL")
	flag.StringVar(&c.provider, "provider", "http://127.0.0.1:8081", "the provider's URL")
	flag.StringVar(&c.callback, "callback", "http://127.0.0.1:8080/callbacks/payment", "where the provider reports payments")
	flag.Int64Var(&c.node, "node", 0, "this instance's Snowflake node, 0 to 1023; each needs its own")
	flag.DurationVar(&c.lockWait, "lock-wait", 2*time.Second, "how long a request waits for its user's lock")
	flag.Parse()
	c.secret = os.Getenv("PROVIDER_SECRET")
	if c.secret == "" {
		log.Fatal("set PROVIDER_SECRET, to the same value for the shop and the provider")
	}

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	var err error
	if *providerOnly {
		err = serve(ctx, *listen, newProvider(c))
	} else {
		err = runShop(ctx, c, *listen)
	}
	stop()
	if err != nil {
		log.Fatal(err)
	}
}

// serve serves until ctx ends, and then lets requests finish.
func serve(ctx context.Context, listen string, mux *http.ServeMux) error {
	mux.HandleFunc("GET /healthz", func(http.ResponseWriter, *http.Request) {})
	server := &http.Server{Addr: listen, Handler: mux, ReadTimeout: 30 * time.Second}
	stopped := make(chan error, 1)
	context.AfterFunc(ctx, func() {
		ctx, cancel := context.WithTimeout(context.Background(), 20*time.Second)
		defer cancel()
		stopped <- server.Shutdown(ctx)
	})
	slog.Info("listening", "address", listen)
	if err := server.ListenAndServe(); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return <-stopped
}
