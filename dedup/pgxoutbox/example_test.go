package pgxoutbox_test

import (
	"context"
	"fmt"
	"log"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/watermilldedup/watermill-dedup/dedup/pgxoutbox"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/internal/testenv/testdb"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func Example() {
	ctx := context.Background()
	pool, err := pgxpool.New(ctx, testdb.Postgres().Create(testenv.Package).DSN())
	check(err)
	defer pool.Close()

	box, err := pgxoutbox.New(ctx, pool, pgxoutbox.Config{})
	check(err)
	defer box.Close()

	err = pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
		return box.Add(ctx, tx, "receipts", message.NewMessage("", []byte("a book")))
	})
	check(err)

	waiting, _, err := box.Backlog(ctx)
	check(err)
	fmt.Println(waiting)
	// Output: 1
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
