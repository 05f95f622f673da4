package inbox

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"slices"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/usercode"
)

// concurrentBatches is how many of a handler's batches run at once, so that one can be
// prepared while another commits.
const concurrentBatches = 2

// BatchHandler is [Inbox.Handler] for many messages to a transaction. It gathers
// the deliveries that arrive while earlier batches run, so it needs a concurrent
// subscriber such as the consumer's, and hands fn those that are fresh.
//
// If fn fails or panics, the batch is rolled back and tried again in halves,
// until the error belongs to one message. The others are committed.
// Each message's own context has its dedup.StableKey; ctx has none.
func (in *Inbox) BatchHandler(fn func(ctx context.Context, messages []*message.Message, tx *sql.Tx) error) message.NoPublishHandlerFunc {
	b := batchHandler{in, fn}
	batches := &gatherer{maxRunning: cmp.Or(in.table.Writers, concurrentBatches), maxBatch: in.config.MaxBatch, timeout: in.config.Timeout, run: b.run}
	return in.handler(func(ctx context.Context, u *unit) error {
		return u.invoke(ctx, func() error { return batches.submit(ctx, u) })
	})
}

type batchHandler struct {
	inbox *Inbox
	fn    func(context.Context, []*message.Message, *sql.Tx) error
}

func (b batchHandler) run(ctx context.Context, batch []*entry) {
	units := make([]*unit, len(batch))
	for i, e := range batch {
		units[i] = e.unit
	}
	err := b.inbox.transact(ctx, units, b.call)
	if err != nil && len(batch) > 1 && !unstarted(err) && ctx.Err() == nil {
		b.run(ctx, batch[:len(batch)/2])
		b.run(ctx, batch[len(batch)/2:])
		return
	}
	for _, e := range batch {
		e.result <- err
	}
}

// call runs the user's function on a goroutine of its own, so that neither a
// panic nor runtime.Goexit can strand the rest of the batch.
func (b batchHandler) call(ctx context.Context, tx *sql.Tx, fresh []*unit) error {
	messages := make([]*message.Message, len(fresh))
	for i, u := range fresh {
		messages[i] = u.pass.Message
	}
	result := make(chan error)
	go func() {
		err := errors.New("inbox: the batch handler ended its goroutine")
		defer func() { result <- err }()
		err = usercode.Call(func() error { return b.fn(ctx, messages, tx) })
	}()
	err := <-result
	if panicked, ok := errors.AsType[*usercode.Panic](err); ok {
		return fmt.Errorf("inbox: the batch handler ended in a %w\n%s", panicked, panicked.Stack)
	}
	if err == nil && slices.ContainsFunc(fresh, func(u *unit) bool { return u.pass.Nacked() }) {
		return dedup.ErrNacked
	}
	return err
}
