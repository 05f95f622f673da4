// Command inbox handles one message twice and inserts its row once. It needs no server.
package main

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

func main() {
	ctx := context.Background()
	db, err := sql.Open("sqlite", ":memory:")
	check(err)
	defer db.Close()
	db.SetMaxOpenConns(1) // Each connection would get a database of its own.
	_, err = db.Exec("CREATE TABLE orders (item TEXT)")
	check(err)

	in, err := inbox.New(ctx, db, inbox.Config{Namespace: "billing", Dialect: sqlstore.SQLite})
	check(err)
	defer in.Close()
	handler := in.Handler(func(msg *message.Message, tx *sql.Tx) error {
		_, err := tx.ExecContext(msg.Context(), "INSERT INTO orders VALUES (?)", string(msg.Payload))
		return err
	})

	for range 2 {
		check(handler(message.NewMessage("order-1", []byte("a book"))))
	}
	var orders int
	check(db.QueryRow("SELECT count(*) FROM orders").Scan(&orders))
	fmt.Println("orders:", orders)
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
