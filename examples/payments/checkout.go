package main

import (
	"crypto/rand"
	"database/sql"
	"encoding/json"
	"html/template"
	"net/http"
	"strconv"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/watermilldedup/watermill-dedup/dedup"
)

var form = template.Must(template.New("").Parse(`<!doctype html>
<title>Checkout</title>
<form method="post" action="/checkout">
  <input type="hidden" name="idempotency_token" value="{{.Token}}">
  <input type="hidden" name="number" value="{{.Number}}">
  <select name="item"><option>book<option>print<option>yacht</select>
  <button>Buy</button>
</form>
`))

func (s *shop) showCheckout(w http.ResponseWriter, r *http.Request, customer string) error {
	token, err := s.tokens.Issue(r.Context(), customer)
	if err != nil {
		return err
	}
	w.Header().Set("Cache-Control", "no-store")
	return form.Execute(w, struct{ Token, Number string }{token, rand.Text()})
}

// submitCheckout is behind the token middleware, so a double click runs it once.
// It only queues the order. The publisher gives the message a Snowflake ID,
// which becomes the order's.
func (s *shop) submitCheckout(w http.ResponseWriter, r *http.Request, customer string) error {
	o := order{Customer: customer, Number: r.PostFormValue("number"), Item: r.PostFormValue("item")}
	if !validName(o.Number) || !validName(o.Item) {
		return errInvalid
	}
	payload, _ := json.Marshal(o)
	msg := message.NewMessage("", payload)
	if err := s.publisher.Publish(checkouts, msg); err != nil {
		return err
	}
	o.ID, _ = strconv.ParseInt(msg.UUID, 10, 64)
	w.Header().Set("Location", "/orders/"+msg.UUID)
	return writeJSON(w, http.StatusAccepted, o)
}

// placeCheckout runs in the inbox's transaction.
func (s *shop) placeCheckout(msg *message.Message, tx *sql.Tx) error {
	o, err := orderIn(msg)
	if err != nil {
		return err
	}
	o.ID, err = strconv.ParseInt(msg.UUID, 10, 64)
	if err != nil {
		return dedup.Permanent(err)
	}
	return s.place(msg.Context(), tx, &o)
}

func orderIn(msg *message.Message) (o order, err error) {
	err = json.Unmarshal(msg.Payload, &o)
	return o, dedup.Permanent(err)
}
