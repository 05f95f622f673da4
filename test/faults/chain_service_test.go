package faults

import (
	"context"
	"database/sql"
	"errors"
	"os"
	"syscall"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/watermilldedup/watermill-dedup/consumer"
	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/inbox"
	"github.com/watermilldedup/watermill-dedup/dedup/memstore"
	"github.com/watermilldedup/watermill-dedup/dedup/outbox"
	"github.com/watermilldedup/watermill-dedup/dedup/pgxinbox"
	"github.com/watermilldedup/watermill-dedup/dedup/pgxoutbox"
	"github.com/watermilldedup/watermill-dedup/internal/relay"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

// chainLink makes a child one service of a chain. For each message it commits a
// row and an event, whose ID it leaves to the outbox.
type chainLink struct {
	Next string // the queue of its events
	Pgx  bool
	// These are files. While Hold exists no event leaves. The relay that removes
	// DieBefore or DieAfter is killed on that side of its publish.
	Hold, DieBefore, DieAfter string
}

const chainInsert = "INSERT INTO effects VALUES ($1)"

func (c *child) runChainLink(ctx context.Context) {
	open := c.openStandardLink
	if c.Link.Pgx {
		open = c.openPgxLink
	}
	handler, runRelay := open(ctx)

	// The Guard forgets at once, so only the inbox can drop a repeat.
	guard, err := dedup.New(memstore.New(memstore.Config{}), dedup.Config{Namespace: "chain", Retention: time.Millisecond})
	check(err)
	queues, err := consumer.New(consumer.Config{URL: c.AMQP, Guard: guard})
	check(err)
	queues.Handle(c.Queue, handler)
	to := c.publisher()
	go func() {
		<-queues.Ready()
		c.note("ready", "-")
		check(runRelay(ctx, relay.PublishFunc(func(topic string, events ...*message.Message) error {
			if _, err := os.Stat(c.Link.Hold); err == nil {
				return errors.New("the test holds the events back")
			}
			dieIfRemoved(c.Link.DieBefore)
			if err := to.Publish(topic, events...); err != nil {
				return err
			}
			dieIfRemoved(c.Link.DieAfter)
			return nil
		})))
	}()
	check(queues.Run(ctx))
}

func dieIfRemoved(file string) {
	if os.Remove(file) == nil {
		check(syscall.Kill(os.Getpid(), syscall.SIGKILL))
		select {}
	}
}

type relayFunc func(context.Context, message.Publisher) error

func (c *child) openStandardLink(ctx context.Context) (message.NoPublishHandlerFunc, relayFunc) {
	db := c.Database.Open(testenv.Package, 8)
	in, err := inbox.New(ctx, db, inbox.Config{Namespace: "chain", Dialect: c.Database.Dialect})
	check(err)
	box, err := outbox.New(ctx, db, outbox.Config{Dialect: c.Database.Dialect, Lease: c.Lease, MaxRetryDelay: time.Second})
	check(err)
	return in.Handler(func(msg *message.Message, tx *sql.Tx) error {
		if _, err := tx.ExecContext(msg.Context(), chainInsert, string(msg.Payload)); err != nil {
			return err
		}
		return box.Add(msg.Context(), tx, c.Link.Next, message.NewMessage("", msg.Payload))
	}), box.Relay
}

func (c *child) openPgxLink(ctx context.Context) (message.NoPublishHandlerFunc, relayFunc) {
	pool, err := pgxpool.New(ctx, c.Database.DSN())
	check(err)
	in, err := pgxinbox.New(ctx, pool, pgxinbox.Config{Namespace: "chain"})
	check(err)
	box, err := pgxoutbox.New(ctx, pool, pgxoutbox.Config{Lease: c.Lease, MaxRetryDelay: time.Second})
	check(err)
	return in.Handler(func(msg *message.Message, tx pgx.Tx) error {
		if _, err := tx.Exec(msg.Context(), chainInsert, string(msg.Payload)); err != nil {
			return err
		}
		return box.Add(msg.Context(), tx, c.Link.Next, message.NewMessage("", msg.Payload))
	}), box.Relay
}
