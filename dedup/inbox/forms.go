package inbox

import (
	"context"
	"database/sql"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/watermilldedup/watermill-dedup/dedup"
)

// With returns the same Inbox, but with the Scope, Key, ComparePayload and
// Retention of rules for the handlers that it makes. Without it they follow the
// Guard that they are behind, or else its defaults.
func (in *Inbox) With(rules dedup.MiddlewareConfig) *Inbox { return &Inbox{in.core.With(rules)} }

// Handler returns a Watermill handler that runs fn, in a transaction, once for
// each message. A duplicate is acked without running. If fn fails, panics or
// nacks, everything is rolled back, and its error's [dedup.Verdict] applies.
//
// Behind a Guard the commit comes before the completion, so a Guard whose store
// forgets costs only speed. An unreachable database gives [dedup.ErrUnavailable].
func (in *Inbox) Handler(fn func(msg *message.Message, tx *sql.Tx) error) message.NoPublishHandlerFunc {
	return in.core.Handler(fn)
}

// HandlerTx is [Inbox.Handler] for a subscriber that puts its own transaction in
// each message's context, and commits it after the ack, as watermill-sql's does.
// txOf returns that transaction, which must be on the Inbox's database, or nil
// if there is none, which fails the message.
//
// If fn fails, panics or nacks, its writes and the marker are undone, and the
// transaction goes on. Success is reported as [dedup.Staged].
func (in *Inbox) HandlerTx(txOf func(ctx context.Context) *sql.Tx, fn func(msg *message.Message, tx *sql.Tx) error) message.NoPublishHandlerFunc {
	return in.core.HandlerTx(txOf, fn)
}

// BatchHandler is [Inbox.Handler] for many messages to a transaction. It gathers
// the deliveries that arrive while earlier batches run, so it needs a concurrent
// subscriber such as the consumer's, and hands fn those that are fresh.
//
// If fn fails or panics, the batch is rolled back and tried again in halves,
// until the error belongs to one message. If it times out, each message is tried
// alone; fn must return when ctx ends. The other messages are committed.
// Each message's own context has its dedup.StableKey; ctx has none.
func (in *Inbox) BatchHandler(fn func(ctx context.Context, messages []*message.Message, tx *sql.Tx) error) message.NoPublishHandlerFunc {
	return in.core.BatchHandler(fn)
}

// Do runs fn in a transaction unless the call's key has been committed, and
// returns fn's result, fresh or stored. A concurrent duplicate waits for the
// first to end. The call's Lease and Wait are unused. fn must not end tx.
//
// Its own errors are those of [dedup.Guard.Do].
func (in *Inbox) Do(ctx context.Context, call dedup.Call, fn func(ctx context.Context, tx *sql.Tx) ([]byte, error)) (dedup.Result, error) {
	return in.core.Do(ctx, call, fn)
}

// DoTx is [Inbox.Do] inside a transaction of the caller's, which the caller
// commits, and retries if it deadlocks. If fn fails, its writes and the marker
// are undone, and the transaction goes on. Success is reported as [dedup.Staged].
func (in *Inbox) DoTx(ctx context.Context, tx *sql.Tx, call dedup.Call, fn func(ctx context.Context, tx *sql.Tx) ([]byte, error)) (dedup.Result, error) {
	return in.core.DoTx(ctx, tx, call, fn)
}

// Inspect reads a marker without changing it. Work that has not been committed
// is absent. Its errors are those of [dedup.Guard.Inspect].
func (in *Inbox) Inspect(ctx context.Context, scope, key string) (dedup.Status, error) {
	return in.core.Inspect(ctx, scope, key)
}

// Forget deletes a marker so that its work can run again, and reports whether
// there was one. A Guard in front of the Inbox must forget the key too.
func (in *Inbox) Forget(ctx context.Context, scope, key string) (bool, error) {
	return in.core.Forget(ctx, scope, key)
}
