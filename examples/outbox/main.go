// Command outbox publishes the event of a transaction that commits, and not that
// of one that rolls back. It needs no server.
package main

import (
	"context"
	"database/sql"
	"fmt"
	"log"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"
	"golang.org/x/sync/errgroup"
	_ "modernc.org/sqlite"

	"github.com/watermilldedup/watermill-dedup/dedup/outbox"
	"github.com/watermilldedup/watermill-dedup/dedup/sqlstore"
)

func main() {
	ctx, stop := context.WithCancel(context.Background())
	db, err := sql.Open("sqlite", ":memory:")
	check(err)
	defer db.Close()
	db.SetMaxOpenConns(1) // Each connection would get a database of its own.
	box, err := outbox.New(ctx, db, outbox.Config{Dialect: sqlstore.SQLite})
	check(err)
	defer box.Close()

	broker := gochannel.NewGoChannel(gochannel.Config{}, nil)
	receipts, err := broker.Subscribe(ctx, "receipts")
	check(err)
	var relay errgroup.Group
	relay.Go(func() error { return box.Relay(ctx, broker) })

	tx, err := db.BeginTx(ctx, nil)
	check(err)
	check(box.Add(ctx, tx, "receipts", message.NewMessage("", []byte("a pen"))))
	check(tx.Rollback())

	tx, err = db.BeginTx(ctx, nil)
	check(err)
	check(box.Add(ctx, tx, "receipts", message.NewMessage("", []byte("a book"))))
	check(tx.Commit())

	receipt := <-receipts
	fmt.Println("a receipt for", string(receipt.Payload))
	stop()
	check(relay.Wait())
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
