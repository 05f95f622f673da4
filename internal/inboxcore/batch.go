package inboxcore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/usercode"
)

// BatchHandler runs fn for many messages to a transaction.
func (in *Inbox[T]) BatchHandler(fn func(context.Context, []*message.Message, T) error) message.NoPublishHandlerFunc {
	batches := &gatherer{
		maxBatch: in.config.MaxBatch, maxWorkers: cmp.Or(in.table.Writers, maxWorkers), timeout: in.config.Timeout,
		fairShare: in.table.FairShare,
		run:       func(ctx context.Context, units []*unit) error { return in.transact(ctx, units, batchFunc[T](fn).call) },
	}
	return in.handler(dedup.Committed, func(ctx context.Context, u *unit) error {
		return u.retrying(func() error {
			return u.invoke(ctx, func() error { return batches.submit(ctx, u) })
		})
	})
}

type batchFunc[T any] func(context.Context, []*message.Message, T) error

// call runs the user's function on a goroutine of its own, so that neither a
// panic nor runtime.Goexit can strand the rest of the batch.
func (fn batchFunc[T]) call(ctx context.Context, tx T, fresh []*unit) error {
	messages := make([]*message.Message, len(fresh))
	for i, u := range fresh {
		messages[i] = u.pass.Message
	}
	result := make(chan error)
	go func() {
		err := errors.New("inbox: the batch handler ended its goroutine")
		defer func() { result <- err }()
		err = usercode.Call(func() error { return fn(ctx, messages, tx) })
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
