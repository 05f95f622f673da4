package sqlstore_test

import (
	"context"
	"database/sql"
	"fmt"
	"log"

	_ "modernc.org/sqlite"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/sqlstore"
)

func Example() {
	ctx := context.Background()
	db, err := sql.Open("sqlite", ":memory:") // a file's name makes it durable
	check(err)
	defer db.Close()
	db.SetMaxOpenConns(1)

	store, err := sqlstore.New(ctx, db, sqlstore.Config{Dialect: sqlstore.SQLite})
	check(err)
	defer store.Close()
	guard, err := dedup.New(store, dedup.Config{Namespace: "billing"})
	check(err)
	defer guard.Close()

	for range 2 {
		result, err := guard.Do(ctx, dedup.Call{Key: "1001"}, func(context.Context) ([]byte, error) { return nil, nil })
		fmt.Println(result.Replayed, err)
	}
	// Output:
	// false <nil>
	// true <nil>
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
