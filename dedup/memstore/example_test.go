package memstore_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/memstore"
)

func Example() {
	guard, err := dedup.New(memstore.New(memstore.Config{MaxKeys: 1}), dedup.Config{Namespace: "billing"})
	if err != nil {
		log.Fatal(err)
	}
	defer guard.Close()

	for _, key := range []string{"a", "a", "b"} {
		result, err := guard.Do(context.Background(), dedup.Call{Key: key}, func(context.Context) ([]byte, error) { return nil, nil })
		fmt.Println(key, "replayed:", result.Replayed, "full:", errors.Is(err, memstore.ErrFull))
	}
	// Output:
	// a replayed: false full: false
	// a replayed: true full: false
	// b replayed: false full: true
}
