package main

import (
	"context"
	"database/sql"
	_ "embed"
	"encoding/json"
	"errors"
	"log/slog"
	"net/http"

	"github.com/bwmarrin/snowflake"
	_ "github.com/jackc/pgx/v5/stdlib"
	"github.com/redis/go-redis/v9"
	"golang.org/x/sync/errgroup"

	"github.com/watermilldedup/watermill-dedup/consumer"
	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/deduphttp"
	"github.com/watermilldedup/watermill-dedup/dedup/inbox"
	"github.com/watermilldedup/watermill-dedup/dedup/outbox"
	"github.com/watermilldedup/watermill-dedup/dedup/redisstore"
	"github.com/watermilldedup/watermill-dedup/dedup/sqlstore"
	"github.com/watermilldedup/watermill-dedup/dedup/token"
	"github.com/watermilldedup/watermill-dedup/publisher"
)

//go:embed schema.sql
var schema string

// The queues.
const (
	checkouts = "payments.checkouts"
	charges   = "payments.charges"
	refunds   = "payments.refunds"
)

type shop struct {
	config
	db        *sql.DB
	guard     *dedup.Guard
	inbox     *inbox.Inbox
	outbox    *outbox.Outbox
	publisher *publisher.Publisher
	tokens    *token.Issuer
	newID     func() string
}

func runShop(ctx context.Context, c config, listen string) (err error) {
	s := &shop{config: c}
	node, err := snowflake.NewNode(c.node)
	if err != nil {
		return err
	}
	s.newID = func() string { return node.Generate().String() }

	s.db, err = sql.Open("pgx", c.postgres)
	if err != nil {
		return err
	}
	defer s.db.Close()
	s.db.SetMaxOpenConns(16)
	s.db.SetMaxIdleConns(16)
	_, err = s.db.ExecContext(ctx, schema)
	if err != nil {
		return err
	}
	s.inbox, err = inbox.New(ctx, s.db, inbox.Config{Namespace: "payments", Dialect: sqlstore.Postgres})
	if err != nil {
		return err
	}
	defer s.inbox.Close()
	s.outbox, err = outbox.New(ctx, s.db, outbox.Config{Dialect: sqlstore.Postgres})
	if err != nil {
		return err
	}
	defer s.outbox.Close()

	client := redis.NewClient(&redis.Options{Addr: c.redis})
	defer client.Close()
	s.guard, err = dedup.New(redisstore.New(client, redisstore.Config{}), dedup.Config{Namespace: "payments"})
	if err != nil {
		return err
	}
	defer s.guard.Close()
	s.tokens, err = token.New(s.guard, token.Config{Purpose: "checkout", Caller: customerOf})
	if err != nil {
		return err
	}
	s.publisher, err = publisher.New(publisher.Config{URL: c.amqp, NewID: s.newID})
	if err != nil {
		return err
	}
	defer s.publisher.Close()
	return s.run(ctx, listen)
}

func (s *shop) run(ctx context.Context, listen string) error {
	idempotent, err := deduphttp.New(s.guard, deduphttp.Config{Caller: customerOf})
	if err != nil {
		return err
	}
	mux := http.NewServeMux()
	mux.Handle("POST /orders", idempotent(s.handler(s.createOrder)))
	mux.Handle("GET /orders/{id}", s.handler(s.showOrder))
	mux.Handle("POST /orders/{id}/refunds", s.handler(s.createRefund))
	mux.Handle("GET /checkout", s.handler(s.showCheckout))
	mux.Handle("POST /checkout", s.tokens.Middleware(s.handler(s.submitCheckout)))
	mux.HandleFunc("POST /callbacks/payment", func(w http.ResponseWriter, r *http.Request) { respond(w, s.confirmPayment(w, r)) })

	c, err := consumer.New(consumer.Config{URL: s.amqp, Guard: s.guard})
	if err != nil {
		return err
	}
	c.Handle(checkouts, s.inbox.Handler(s.placeCheckout))
	c.Handle(charges, s.charge)
	c.Handle(refunds, s.refund)

	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return c.Run(ctx) })
	select {
	case <-c.Ready():
		group.Go(func() error { return s.outbox.Relay(ctx, s.publisher) })
		group.Go(func() error { return serve(ctx, listen, mux) })
	case <-ctx.Done():
	}
	return group.Wait()
}

// customerOf stands for authentication: it takes any password. Replace it.
func customerOf(r *http.Request) string {
	name, _, _ := r.BasicAuth()
	return name
}

// refusal is an error that the client is told of.
type refusal struct {
	status int
	text   string
}

func (r refusal) Error() string { return r.text }

// handler serves a customer's request.
func (s *shop) handler(serve func(w http.ResponseWriter, r *http.Request, customer string) error) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		customer := customerOf(r)
		if !validName(customer) {
			w.Header().Set("WWW-Authenticate", `Basic realm="shop"`)
			respond(w, refusal{http.StatusUnauthorized, "sign in, with any name and password"})
			return
		}
		respond(w, serve(w, r, customer))
	}
}

func respond(w http.ResponseWriter, err error) {
	if err == nil {
		return
	}
	r := refusal{http.StatusServiceUnavailable, "try again"}
	if !errors.As(err, &r) {
		slog.Error("a request failed", "error", err)
	}
	if r.status == http.StatusTooManyRequests || r.status == http.StatusServiceUnavailable {
		w.Header().Set("Retry-After", "1")
	}
	http.Error(w, r.text, r.status)
}

func readJSON[T any](w http.ResponseWriter, r *http.Request) (value T, err error) {
	if json.NewDecoder(http.MaxBytesReader(w, r.Body, 4096)).Decode(&value) != nil {
		err = refusal{http.StatusBadRequest, "the body must be JSON of at most 4 KiB"}
	}
	return value, err
}

func writeJSON[T any](w http.ResponseWriter, status int, value T) error {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(value) // a client that has gone is no failure of ours
	return nil
}

func (s *shop) transact(ctx context.Context, fn func(*sql.Tx) error) error {
	tx, err := s.db.BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	defer tx.Rollback() //nolint:errcheck // nothing is left to undo after a commit
	if err := fn(tx); err != nil {
		return err
	}
	return tx.Commit()
}

// changed reports whether a statement changed a row.
func changed(result sql.Result, err error) (bool, error) {
	if err != nil {
		return false, err
	}
	n, err := result.RowsAffected()
	return n > 0, err
}
