// Command redisstore sends each invoice once, however often it is run.
package main

import (
	"context"
	"flag"
	"fmt"
	"log"

	"github.com/redis/go-redis/v9"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/redisstore"
)

func main() {
	addr := flag.String("redis", "localhost:6379", "the address of Redis")
	flag.Parse()
	if err := run(*addr); err != nil {
		log.Fatal(err)
	}
}

func run(addr string) error {
	client := redis.NewClient(&redis.Options{Addr: addr})
	defer client.Close()
	guard, err := dedup.New(redisstore.New(client, redisstore.Config{}), dedup.Config{Namespace: "billing"})
	if err != nil {
		return err
	}
	defer guard.Close()

	_, err = guard.Do(context.Background(), dedup.Call{Scope: "invoices", Key: "1001"}, func(context.Context) ([]byte, error) {
		fmt.Println("sending invoice 1001")
		return nil, nil
	})
	return err
}
