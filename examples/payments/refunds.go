package main

import (
	"database/sql"
	"net/http"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/watermilldedup/watermill-dedup/dedup"
)

type refund struct {
	Number  string `json:"number"`
	OrderID int64  `json:"order_id,string"`
}

// createRefund needs no key. The unique number catches a repeat of this refund,
// and the order's state catches a second refund under another number.
func (s *shop) createRefund(w http.ResponseWriter, r *http.Request, customer string) error {
	f, err := readJSON[refund](w, r)
	if err != nil {
		return err
	}
	if !validName(f.Number) {
		return errInvalid
	}
	o, err := s.findOrder(r, customer)
	if err != nil {
		return err
	}

	ctx := r.Context()
	if err := s.transact(ctx, func(tx *sql.Tx) error {
		created, err := changed(tx.ExecContext(ctx, `INSERT INTO refunds VALUES ($1, $2, $3) ON CONFLICT DO NOTHING`, customer, f.Number, o.ID))
		if err != nil {
			return err
		}
		f.OrderID = o.ID
		if !created {
			return tx.QueryRowContext(ctx, `SELECT order_id FROM refunds WHERE customer = $1 AND number = $2`, customer, f.Number).Scan(&f.OrderID)
		}
		if refunded, err := advance(ctx, tx, o.ID, "paid", "refunded"); err != nil {
			return err
		} else if !refunded {
			return refusal{http.StatusConflict, "only a paid order can be refunded"}
		}
		return s.announce(ctx, tx, refunds, o)
	}); err != nil {
		return err
	}
	if f.OrderID != o.ID {
		return refusal{http.StatusUnprocessableEntity, "that number belongs to another order's refund"}
	}
	return writeJSON(w, http.StatusCreated, f)
}

func (s *shop) refund(msg *message.Message) error {
	_, err := post(msg.Context(), s.provider+"/refunds", s.secret, dedup.StableKey(msg.Context()), msg.Payload)
	return err
}
