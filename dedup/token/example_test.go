package token_test

import (
	"context"
	"fmt"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/memstore"
	"github.com/watermilldedup/watermill-dedup/dedup/token"
)

func Example() {
	guard, _ := dedup.New(memstore.New(memstore.Config{}), dedup.Config{Namespace: "shop"})
	defer guard.Close()
	ctx, buy := context.Background(), func(context.Context) error { return nil }

	tokens, err := token.New(guard, token.Config{Purpose: "checkout"})
	if err != nil {
		panic(err)
	}
	issued, err := tokens.Issue(ctx, "ann") // put it in the form
	if err != nil {
		panic(err)
	}
	fmt.Println(tokens.Redeem(ctx, "ann", issued, buy))
	fmt.Println(tokens.Redeem(ctx, "ann", issued, buy))
	// Output:
	// <nil>
	// token: it has already been used
}
