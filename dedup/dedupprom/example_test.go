package dedupprom_test

import (
	"context"
	"fmt"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/dedupprom"
	"github.com/watermilldedup/watermill-dedup/dedup/memstore"
)

func Example() {
	store, registry := memstore.New(memstore.Config{}), prometheus.NewRegistry()

	observer, err := dedupprom.New(registry)
	if err != nil {
		panic(err)
	}
	guard, err := dedup.New(store, dedup.Config{Namespace: "billing", Observer: observer})
	if err != nil {
		panic(err)
	}
	defer guard.Close()

	_, _ = guard.Do(context.Background(), dedup.Call{Key: "1001"}, func(context.Context) ([]byte, error) { return nil, nil })
	families, _ := registry.Gather()
	fmt.Println(families[0].GetName())
	// Output: dedup_claims_in_flight
}
