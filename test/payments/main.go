// Command payments runs the payments example on private servers until it is
// interrupted. It is what make payments starts.
package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/internal/testenv/shop"
	"github.com/watermilldedup/watermill-dedup/internal/testenv/testdb"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	scope := &testenv.Scope{}
	defer scope.Close()

	fmt.Println("Starting PostgreSQL, Redis, RabbitMQ and the shop...")
	s := shop.Start(scope, testenv.StartRabbitMQ(scope), testdb.StartPostgres(scope), testenv.Addr(scope))
	fmt.Printf(`
Open %s/checkout (any name and password), or send this twice:

  curl -i -u ann: -H 'Idempotency-Key: 1' -d '{"number":"A1","item":"book"}' %[1]s/orders

The provider's books are at %s/books. Ctrl-C stops and deletes everything.
`, s.URLs[0], s.Provider)
	<-ctx.Done()
}
