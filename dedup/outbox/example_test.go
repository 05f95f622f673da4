package outbox_test

import (
	"context"
	"database/sql"
	"fmt"
	"log"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"
	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/errgroup"
	_ "modernc.org/sqlite"

	"github.com/watermilldedup/watermill-dedup/dedup/dedupprom"
	"github.com/watermilldedup/watermill-dedup/dedup/inbox"
	"github.com/watermilldedup/watermill-dedup/dedup/outbox"
	"github.com/watermilldedup/watermill-dedup/dedup/sqlstore"
)

func Example() {
	ctx, stop := context.WithCancel(context.Background())
	db := openDatabase()
	defer db.Close()
	publisher := gochannel.NewGoChannel(gochannel.Config{}, nil) // A real service would use package publisher.
	defer publisher.Close()
	receipts, err := publisher.Subscribe(ctx, "receipts")
	check(err)

	box, err := outbox.New(ctx, db, outbox.Config{Dialect: sqlstore.SQLite})
	check(err)
	defer box.Close()
	var group errgroup.Group
	group.Go(func() error { return box.Relay(ctx, publisher) })

	in, err := inbox.New(ctx, db, inbox.Config{Namespace: "billing", Dialect: sqlstore.SQLite})
	check(err)
	defer in.Close()
	handler := in.Handler(func(msg *message.Message, tx *sql.Tx) error {
		if _, err := tx.ExecContext(msg.Context(), "INSERT INTO orders VALUES (?)", string(msg.Payload)); err != nil {
			return err
		}
		return box.Add(msg.Context(), tx, "receipts", message.NewMessage("", msg.Payload))
	})
	check(handler(message.NewMessage("1001", []byte("a book"))))

	fmt.Println("a receipt for", string((<-receipts).Payload))
	stop()
	check(group.Wait())
	// Output: a receipt for a book
}

func ExampleOutbox_Backlog() {
	ctx, db, registry := context.Background(), openDatabase(), prometheus.NewPedanticRegistry()
	box, err := outbox.New(ctx, db, outbox.Config{Dialect: sqlstore.SQLite})
	check(err)
	defer box.Close()

	err = dedupprom.RegisterOutbox(registry, "billing", box)
	check(err)

	tx, err := db.BeginTx(ctx, nil)
	check(err)
	check(box.Add(ctx, tx, "receipts", message.NewMessage("", nil), message.NewMessage("", nil)))
	check(tx.Commit())
	families, err := registry.Gather()
	check(err)
	fmt.Println(families[0].GetName(), families[0].GetMetric()[0].GetGauge().GetValue())
	check(db.Close())
	// Output: dedup_outbox_events 2
}

func openDatabase() *sql.DB {
	db, err := sql.Open("sqlite", ":memory:")
	check(err)
	db.SetMaxOpenConns(1)
	_, err = db.Exec("CREATE TABLE orders (body TEXT)")
	check(err)
	return db
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
