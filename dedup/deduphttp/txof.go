package deduphttp

import (
	"context"
	"database/sql"
	"net/http"

	"github.com/watermilldedup/watermill-dedup/dedup"
)

// InboxOf is an inbox whose transactions are of type Tx, such as a *pgxinbox.Inbox.
type InboxOf[Tx any] interface {
	Do(ctx context.Context, call dedup.Call, fn func(context.Context, Tx) ([]byte, error)) (dedup.Result, error)
}

// NewTxOf is [NewTx] for an inbox with another type of transaction, such as pgx.Tx.
func NewTxOf[Tx any](in InboxOf[Tx], config Config, handler func(w http.ResponseWriter, r *http.Request, tx Tx) error) (http.Handler, error) {
	if in == nil || handler == nil {
		return NewTx(nil, config, nil)
	}
	return NewTx(txInContext[Tx]{in}, config, func(w http.ResponseWriter, r *http.Request, _ *sql.Tx) error {
		return handler(w, r, r.Context().Value(txKey{}).(Tx))
	})
}

type txKey struct{}

// txInContext is an [Inbox] that passes its transaction on in the context.
type txInContext[Tx any] struct{ inbox InboxOf[Tx] }

func (in txInContext[Tx]) Do(ctx context.Context, call dedup.Call, fn func(context.Context, *sql.Tx) ([]byte, error)) (dedup.Result, error) {
	return in.inbox.Do(ctx, call, func(ctx context.Context, tx Tx) ([]byte, error) {
		return fn(context.WithValue(ctx, txKey{}, tx), nil)
	})
}
