package dedup_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/memstore"
)

func newGuard() *dedup.Guard {
	guard, err := dedup.New(memstore.New(memstore.Config{}), dedup.Config{Namespace: "billing"})
	if err != nil {
		log.Fatal(err)
	}
	return guard
}

func ExampleGuard_MiddlewareWith() {
	guard := newGuard()
	defer guard.Close()

	byOrder := guard.MiddlewareWith(dedup.MiddlewareConfig{
		Scope:     "charge",
		Key:       dedup.KeyFromJSON("order.id"),
		Retention: 7 * 24 * time.Hour,
	})

	handler := byOrder(func(msg *message.Message) ([]*message.Message, error) {
		fmt.Println("charged by", msg.UUID)
		return nil, nil
	})
	for _, id := range []string{"first", "second"} {
		_, _ = handler(message.NewMessage(id, []byte(`{"order": {"id": 7}}`)))
	}
	// Output: charged by first
}

func ExampleGuard_Do() {
	guard, ctx := newGuard(), context.Background()
	defer guard.Close()

	for range 2 {
		result, err := guard.Do(ctx, dedup.Call{Scope: "invoices", Key: "2027-01"},
			func(context.Context) ([]byte, error) {
				return []byte("sent 12 invoices"), nil
			})
		fmt.Println(string(result.Data), result.Replayed, err)
	}
	// Output:
	// sent 12 invoices false <nil>
	// sent 12 invoices true <nil>
}

func ExampleGuard_Lock() {
	guard, ctx := newGuard(), context.Background()
	defer guard.Close()

	err := guard.Lock(ctx, dedup.Call{Key: "account-7", Wait: 2 * time.Second}, func(context.Context) error {
		fmt.Println("nobody else is in account 7")
		return nil
	})
	fmt.Println(err)
	// Output:
	// nobody else is in account 7
	// <nil>
}

func ExampleVerdictOf() {
	errNotShipped, errThrottled, errNoSuchCard := errors.New("not shipped"), errors.New("throttled"), errors.New("no such card")
	explain := func(err error) error {
		switch {
		case errors.Is(err, errNotShipped):
			return dedup.Defer(err, time.Hour)
		case errors.Is(err, errThrottled):
			return dedup.RetryAfter(err, 90*time.Second)
		case errors.Is(err, errNoSuchCard):
			return dedup.Permanent(err)
		}
		return err
	}
	verdict := dedup.VerdictOf(fmt.Errorf("charge: %w", explain(errNotShipped)))
	fmt.Println(verdict.Kind == dedup.VerdictDefer, verdict.Delay)
	// Output: true 1h0m0s
}
