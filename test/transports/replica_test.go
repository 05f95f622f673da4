package transports

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"os"
	"os/signal"
	"strconv"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/message/router/middleware"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/inbox"
	"github.com/watermilldedup/watermill-dedup/dedup/redisstore"
	"github.com/watermilldedup/watermill-dedup/dedup/sqlstore"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

// replicaVariable holds a replica's settings, and makes the test binary that replica.
const replicaVariable = "DEDUP_TRANSPORTS_REPLICA"

func TestMain(m *testing.M) {
	settings := os.Getenv(replicaVariable)
	if settings == "" {
		testenv.Main(m)
	}
	var r replica
	scope := &testenv.Scope{}
	check(scope, json.Unmarshal([]byte(settings), &r))
	r.serve(scope)
	scope.Close()
}

// writes is how a handler makes its effect.
type writes int

const (
	directly      writes = iota
	inTransaction        // in watermill-sql's transaction
	throughInbox         // in that transaction, behind the inbox
)

// replica is a service that charges orders: a router with the Guard's middleware.
type replica struct {
	Topic  Topic
	Writes writes
	Store  string // the address of the Guard's Redis
	Ledger string // the ledger's database
	Lease  time.Duration

	Work      time.Duration // that each order takes
	FailFirst bool          // makes some orders fail, panic or nack on their first try
	SlowOrder string        // takes slowDeadlines ack deadlines on its first try
	KillAfter string        // the order after whose effect the process gets kill -9
}

const slowDeadlines = 5

// serve runs until SIGTERM.
func (r replica) serve(t testenv.TB) {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	db := openPostgres(t, r.Ledger)
	guard, err := dedup.New(redisstore.New(testenv.RedisClient(t, r.Store), redisstore.Config{}), dedup.Config{Namespace: r.Topic.Name, Lease: r.Lease})
	check(t, err)

	router := testenv.NewRouter(t)
	router.AddMiddleware(recordDeliveries(t, db), guard.Middleware)
	router.AddConsumerHandler("charge", r.Topic.Name, r.Topic.Subscriber(t), r.handler(t, db))
	check(t, errors.Join(router.Run(ctx), guard.Close()))
}

// execer is a database or a transaction.
type execer interface {
	ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error)
}

func (r replica) handler(t testenv.TB, db *sql.DB) message.NoPublishHandlerFunc {
	var tries testenv.Ledger
	charge := func(msg *message.Message, in execer) error {
		if tries.Add(msg.UUID) == 1 {
			if err := r.firstTry(msg); err != nil {
				return err
			}
		}
		time.Sleep(r.Work)
		// A cancelled statement may have run, and the ledger must be in no doubt.
		_, err := in.ExecContext(context.WithoutCancel(msg.Context()), "INSERT INTO effects VALUES ($1)", msg.UUID)
		if err == nil && msg.UUID == r.KillAfter {
			check(t, syscall.Kill(os.Getpid(), syscall.SIGKILL))
			time.Sleep(time.Minute)
		}
		return err
	}
	switch r.Writes {
	case inTransaction:
		return func(msg *message.Message) error { return charge(msg, txOf(msg.Context())) }
	case throughInbox:
		in, err := inbox.New(context.Background(), db, inbox.Config{Namespace: r.Topic.Name, Dialect: sqlstore.Postgres})
		check(t, err)
		closeAtEnd(t, in)
		return exactlyOnce(in, func(msg *message.Message, tx *sql.Tx) error { return charge(msg, tx) })
	}
	return func(msg *message.Message) error { return charge(msg, db) }
}

var errDeclined = errors.New("the card was declined")

func (r replica) firstTry(msg *message.Message) error {
	if msg.UUID == r.SlowOrder {
		time.Sleep(slowDeadlines * r.Topic.AckDeadline)
	}
	if !r.FailFirst {
		return nil
	}
	switch order, _ := strconv.Atoi(msg.UUID); order % 10 {
	case 1:
		return errDeclined
	case 2:
		panic(errDeclined)
	case 3:
		msg.Nack()
		return errDeclined
	case 4:
		return dedup.Defer(errDeclined, 50*time.Millisecond)
	}
	return nil
}

// recordDeliveries writes each delivery's end in the ledger, with how many
// deliveries were in hand when it arrived.
func recordDeliveries(t testenv.TB, db *sql.DB) message.HandlerMiddleware {
	var inHand atomic.Int64
	return func(h message.HandlerFunc) message.HandlerFunc {
		return func(msg *message.Message) ([]*message.Message, error) {
			count := inHand.Add(1)
			outputs, err := middleware.Recoverer(h)(msg)
			inHand.Add(-1)
			_, failure := db.Exec("INSERT INTO deliveries VALUES ($1, $2, $3, $4)", msg.Metadata.Get(copyHeader), err == nil, os.Getpid(), count)
			check(t, failure)
			return outputs, err
		}
	}
}
