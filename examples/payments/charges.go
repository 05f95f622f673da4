package main

import (
	"context"
	"crypto/subtle"
	"database/sql"
	"encoding/json"
	"fmt"
	"net/http"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/watermilldedup/watermill-dedup/dedup"
)

// charge calls the provider, which no transaction can cover. The stable key
// lets the provider drop the repeat that a crash here would cause.
func (s *shop) charge(msg *message.Message) error {
	o, err := orderIn(msg)
	if err != nil {
		return err
	}
	ctx := msg.Context()
	status, err := post(ctx, s.provider+"/charges", s.secret, dedup.StableKey(ctx), msg.Payload)
	if status != http.StatusPaymentRequired {
		return err
	}
	// Refused: undo the order. Its state makes that happen once.
	return s.transact(ctx, func(tx *sql.Tx) error {
		cancelled, err := advance(ctx, tx, o.ID, "pending", "cancelled")
		if cancelled {
			_, err = tx.ExecContext(ctx, `UPDATE stock SET quantity = quantity + 1, version = version + 1 WHERE item = $1`, o.Item)
		}
		return err
	})
}

// payment is the provider's report.
type payment struct {
	ID      string `json:"payment_id"`
	OrderID int64  `json:"order_id,string"`
}

// confirmPayment takes the provider's callback, which comes with no
// Idempotency-Key. The payment's ID is the key, and repeats get the first answer.
func (s *shop) confirmPayment(w http.ResponseWriter, r *http.Request) error {
	if !knows(r, s.secret) {
		return refusal{http.StatusForbidden, "only the provider may call this"}
	}
	p, err := readJSON[payment](w, r)
	if err != nil {
		return err
	}
	result, err := s.inbox.Do(r.Context(), dedup.Call{Scope: "callbacks", Key: p.ID}, func(ctx context.Context, tx *sql.Tx) ([]byte, error) {
		paid, err := advance(ctx, tx, p.OrderID, "pending", "paid")
		return fmt.Appendf(nil, `{"accepted":%t,"at":%q}`, paid, time.Now().Format(time.RFC3339Nano)), err
	})
	if dedup.IsPermanent(err) {
		return refusal{http.StatusBadRequest, "payment_id is missing or too long"}
	} else if err != nil {
		return err
	}
	return writeJSON(w, http.StatusOK, json.RawMessage(result.Data))
}

func knows(r *http.Request, secret string) bool {
	return subtle.ConstantTimeCompare([]byte(r.Header.Get("Authorization")), []byte("Bearer "+secret)) == 1
}
