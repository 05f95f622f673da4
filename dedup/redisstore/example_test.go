package redisstore_test

import (
	"context"
	"fmt"

	"github.com/redis/go-redis/v9"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/redisstore"
)

func Example() {
	client := redis.NewClient(&redis.Options{Addr: redisAddr()})
	defer client.Close()
	guard, err := dedup.New(redisstore.New(client, redisstore.Config{}), dedup.Config{Namespace: "billing"})
	if err != nil {
		panic(err)
	}
	defer guard.Close()

	ctx := context.Background()
	_, err = guard.Do(ctx, dedup.Call{Scope: "orders", Key: "1001"}, func(context.Context) ([]byte, error) { return nil, nil })
	fmt.Println(client.Keys(ctx, "*").Val(), err)
	// Output: [dedup:billing:orders:1001] <nil>
}

func Example_compact() {
	client := redis.NewClient(&redis.Options{Addr: redisAddr()})
	defer client.Close()
	store := redisstore.New(client, redisstore.Config{Compact: true})
	guard, err := dedup.New(store, dedup.Config{Namespace: "billing"})
	if err != nil {
		panic(err)
	}
	defer guard.Close()

	for range 2 {
		_, err = guard.Do(context.Background(), dedup.Call{Scope: "orders", Key: "1001"}, func(context.Context) ([]byte, error) {
			fmt.Println("charged")
			return nil, nil
		})
		if err != nil {
			panic(err)
		}
	}
	// Output: charged
}
