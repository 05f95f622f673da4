// Command sqlstore keeps its keys in a SQLite file, so a second run skips the work.
package main

import (
	"context"
	"database/sql"
	"flag"
	"fmt"
	"log"

	_ "modernc.org/sqlite"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/sqlstore"
)

func main() {
	file := flag.String("db", "keys.db", "the SQLite file")
	flag.Parse()
	ctx := context.Background()
	db, err := sql.Open("sqlite", *file)
	check(err)
	defer db.Close()

	store, err := sqlstore.New(ctx, db, sqlstore.Config{Dialect: sqlstore.SQLite})
	check(err)
	defer store.Close()
	guard, err := dedup.New(store, dedup.Config{Namespace: "billing"})
	check(err)
	defer guard.Close()

	result, err := guard.Do(ctx, dedup.Call{Key: "january"}, func(context.Context) ([]byte, error) {
		fmt.Println("sending invoices")
		return nil, nil
	})
	check(err)
	fmt.Println("replayed:", result.Replayed)
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
