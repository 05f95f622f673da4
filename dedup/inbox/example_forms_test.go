package inbox_test

import (
	"context"
	"database/sql"
	"fmt"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/inbox"
	"github.com/watermilldedup/watermill-dedup/dedup/sqlstore"
)

// openShop returns a database with an empty table of orders, and an inbox on it.
func openShop(ctx context.Context) (*sql.DB, *inbox.Inbox) {
	db, err := sql.Open("sqlite", ":memory:")
	check(err)
	db.SetMaxOpenConns(1)
	_, err = db.Exec("CREATE TABLE orders (item TEXT)")
	check(err)
	in, err := inbox.New(ctx, db, inbox.Config{Namespace: "billing", Dialect: sqlstore.SQLite})
	check(err)
	return db, in
}

func printOrders(db *sql.DB) {
	var orders int
	check(db.QueryRow("SELECT count(*) FROM orders").Scan(&orders))
	fmt.Println("orders:", orders)
}

func ExampleInbox_Do() {
	ctx := context.Background()
	db, in := openShop(ctx)
	defer db.Close()
	defer in.Close()

	call := dedup.Call{Scope: "orders", Key: "order-1"}
	create := func(ctx context.Context, tx *sql.Tx) ([]byte, error) {
		_, err := tx.ExecContext(ctx, "INSERT INTO orders VALUES ('a book')")
		return []byte("created"), err
	}
	result, err := in.Do(ctx, call, create)
	check(err)
	fmt.Println(string(result.Data), result.Replayed)

	tx, err := db.BeginTx(ctx, nil)
	check(err)
	defer func() { _ = tx.Rollback() }()
	result, err = in.DoTx(ctx, tx, call, create)
	check(err)
	check(tx.Commit())
	fmt.Println(string(result.Data), result.Replayed)

	printOrders(db)
	// Output:
	// created false
	// created true
	// orders: 1
}

func ExampleInbox_BatchHandler() {
	db, in := openShop(context.Background())
	defer db.Close()
	defer in.Close()

	handler := in.BatchHandler(func(ctx context.Context, messages []*message.Message, tx *sql.Tx) error {
		for _, msg := range messages {
			if _, err := tx.ExecContext(ctx, "INSERT INTO orders VALUES (?)", string(msg.Payload)); err != nil {
				return err
			}
		}
		return nil
	})

	for _, id := range []string{"order-1", "order-1", "order-2"} {
		check(handler(message.NewMessage(id, []byte("a book"))))
	}
	printOrders(db)
	// Output: orders: 2
}
