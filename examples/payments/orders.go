package main

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"net/http"
	"regexp"
	"strconv"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/publisher"
)

// maxStockTries bounds how often an order loses the race for the stock row.
const maxStockTries = 200

type order struct {
	ID       int64  `json:"id,string"`
	Customer string `json:"customer"`
	Number   string `json:"number"` // the customer's own name for it
	Item     string `json:"item"`
	State    string `json:"state,omitempty"`
}

var (
	validName  = regexp.MustCompile(`^[\w.@-]{1,64}$`).MatchString
	errInvalid = refusal{http.StatusUnprocessableEntity, "a number or an item has 1 to 64 letters, digits, dots and dashes"}
	errNoOrder = refusal{http.StatusNotFound, "there is no such order"}
)

// createOrder is behind the Idempotency-Key middleware, which answers retries.
// The lock keeps one customer's different orders from running at once.
func (s *shop) createOrder(w http.ResponseWriter, r *http.Request, customer string) error {
	o, err := readJSON[order](w, r)
	if err != nil {
		return err
	}
	if !validName(o.Number) || !validName(o.Item) {
		return errInvalid
	}
	o.Customer = customer
	o.ID, _ = strconv.ParseInt(s.newID(), 10, 64)

	err = s.guard.Lock(r.Context(), dedup.Call{Scope: "customer", Key: customer, Wait: s.lockWait}, func(ctx context.Context) error {
		return s.transact(ctx, func(tx *sql.Tx) error { return s.place(ctx, tx, &o) })
	})
	switch {
	case errors.Is(err, dedup.ErrBusy):
		return refusal{http.StatusTooManyRequests, "another order of yours is being placed"}
	case err != nil:
		return err
	case o.State == "sold_out":
		return refusal{http.StatusConflict, "the item is sold out"}
	}
	o.State = "" // it changes, and every answer about one order should be the same
	return writeJSON(w, http.StatusCreated, o)
}

// place records o, takes its stock and asks for its charge. The unique number
// holds even if Redis has forgotten the key: o is then the earlier order.
func (s *shop) place(ctx context.Context, tx *sql.Tx, o *order) error {
	o.State = "pending"
	created, err := changed(tx.ExecContext(ctx, `INSERT INTO orders VALUES ($1, $2, $3, $4, $5) ON CONFLICT (customer, number) DO NOTHING`,
		o.ID, o.Customer, o.Number, o.Item, o.State))
	if err != nil {
		return err
	}
	if !created {
		return tx.QueryRowContext(ctx, `SELECT id, item, state FROM orders WHERE customer = $1 AND number = $2`, o.Customer, o.Number).Scan(&o.ID, &o.Item, &o.State)
	}

	taken, err := takeStock(ctx, tx, o.Item)
	if err != nil {
		return err
	}
	if !taken {
		o.State = "sold_out"
		_, err := advance(ctx, tx, o.ID, "pending", o.State)
		return err
	}
	return s.announce(ctx, tx, charges, *o)
}

// takeStock is guarded by a version column. Two orders for the last item are not
// duplicates, so no key could keep them apart.
func takeStock(ctx context.Context, tx *sql.Tx, item string) (bool, error) {
	for range maxStockTries {
		var quantity, version int
		err := tx.QueryRowContext(ctx, `SELECT quantity, version FROM stock WHERE item = $1`, item).Scan(&quantity, &version)
		if errors.Is(err, sql.ErrNoRows) || err == nil && quantity == 0 {
			return false, nil
		} else if err != nil {
			return false, err
		}
		taken, err := changed(tx.ExecContext(ctx, `UPDATE stock SET quantity = $1, version = version + 1 WHERE item = $2 AND version = $3`, quantity-1, item, version))
		if taken || err != nil {
			return taken, err
		}
	}
	return false, errors.New("the stock keeps changing")
}

// advance moves an order from one state to the next, if it is in the first.
func advance(ctx context.Context, tx *sql.Tx, id int64, from, to string) (bool, error) {
	return changed(tx.ExecContext(ctx, `UPDATE orders SET state = $1 WHERE id = $2 AND state = $3`, to, id, from))
}

// announce writes an event about o to the outbox, under an ID that o decides.
func (s *shop) announce(ctx context.Context, tx *sql.Tx, queue string, o order) error {
	payload, _ := json.Marshal(o)
	return s.outbox.Add(ctx, tx, queue, message.NewMessage(publisher.StableID(queue, strconv.FormatInt(o.ID, 10)), payload))
}

func (s *shop) findOrder(r *http.Request, customer string) (order, error) {
	o := order{Customer: customer}
	o.ID, _ = strconv.ParseInt(r.PathValue("id"), 10, 64)
	err := s.db.QueryRowContext(r.Context(), `SELECT number, item, state FROM orders WHERE id = $1 AND customer = $2`, o.ID, customer).Scan(&o.Number, &o.Item, &o.State)
	if errors.Is(err, sql.ErrNoRows) {
		err = errNoOrder
	}
	return o, err
}

func (s *shop) showOrder(w http.ResponseWriter, r *http.Request, customer string) error {
	o, err := s.findOrder(r, customer)
	if err != nil {
		return err
	}
	return writeJSON(w, http.StatusOK, o)
}
