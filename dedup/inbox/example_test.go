package inbox_test

import (
	"context"
	"database/sql"
	"fmt"
	"log"

	"github.com/ThreeDotsLabs/watermill/message"
	_ "modernc.org/sqlite"

	"github.com/watermilldedup/watermill-dedup/dedup/inbox"
	"github.com/watermilldedup/watermill-dedup/dedup/sqlstore"
)

func Example() {
	ctx := context.Background()
	db, err := sql.Open("sqlite", ":memory:")
	check(err)
	defer db.Close()
	db.SetMaxOpenConns(1)
	_, err = db.Exec("CREATE TABLE orders (body TEXT)")
	check(err)

	in, err := inbox.New(ctx, db, inbox.Config{Namespace: "billing", Dialect: sqlstore.SQLite})
	check(err)
	defer in.Close()

	handler := in.Handler(func(msg *message.Message, tx *sql.Tx) error {
		_, err := tx.ExecContext(msg.Context(), "INSERT INTO orders VALUES (?)", string(msg.Payload))
		return err
	})

	for range 2 {
		check(handler(message.NewMessage("1001", []byte("a book"))))
	}
	var orders int
	check(db.QueryRow("SELECT count(*) FROM orders").Scan(&orders))
	fmt.Println(orders)
	// Output: 1
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
