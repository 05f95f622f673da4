package dedup

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/watermilldedup/watermill-dedup/internal/record"
)

// MaxResult is the most bytes of result, or of output messages, that a record holds.
const MaxResult = record.MaxPayload

// Call names a unit of work for [Guard.Do] or [Guard.Lock]. Only Key is required.
type Call struct {
	// Scope is the kind of work. It appears in metrics, so keep its values few.
	Scope string
	// Key is the unit of work within Scope.
	Key string
	// Fingerprint, if not nil, is the content that Key stands for. Reusing the
	// key with other content gives [ErrConflict]. Only its hash is stored.
	Fingerprint []byte
	// Lease, Retention and Wait override the Guard's. Wait is for another owner
	// only: a store that fails is an error at once.
	Lease, Retention, Wait time.Duration
}

// Result is what [Guard.Do] returns.
type Result struct {
	Data     []byte // what the function returned
	Replayed bool   // whether it came from an earlier call
}

// Do runs fn unless the call's key is done, and returns fn's result, fresh or
// stored. If fn fails or panics, the key is released and a later call runs it
// again. A result past [MaxResult] is returned but not stored.
//
// Its own errors are [ErrBusy], [ErrConflict], [ErrUnavailable], [ErrClosed],
// [ErrNoKey], [ErrTooLong], [ErrCorrupt] and [ErrResultTooLarge]. With any of
// them, fn was not called.
func (g *Guard) Do(ctx context.Context, call Call, fn func(ctx context.Context) ([]byte, error)) (Result, error) {
	if ctx.Err() != nil {
		return Result{}, context.Cause(ctx)
	}
	a, err := g.begin(ctx, call)
	if err != nil {
		return Result{}, err
	}
	defer a.end()

	done, err := a.acquire()
	if err != nil {
		return Result{}, err
	}
	if done != nil {
		data, err := resultOf(done.Body)
		a.report(Duplicate, time.Since(a.began), err)
		return Result{Data: data, Replayed: true}, err
	}

	var data []byte
	if err := a.run(func(ctx context.Context) (err error) {
		data, err = fn(ctx)
		return err
	}); err != nil {
		return Result{}, err
	}
	a.complete(record.ForResult(data))
	return Result{Data: data}, nil
}

func resultOf(body record.Body) ([]byte, error) {
	if body.Kind == record.Dropped {
		return nil, ErrResultTooLarge
	}
	return body.Result(), nil
}

// Lock runs fn while holding the call's key under a renewed lease, and leaves
// no record. Scope defaults to "lock". Like any lease it cannot stop a paused
// holder from resuming: fn should heed its context.
//
// It returns [ErrBusy] if the key stays held for the whole wait, [ErrConflict]
// if [Guard.Do] has completed the same key, and Do's other errors.
func (g *Guard) Lock(ctx context.Context, call Call, fn func(ctx context.Context) error) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	call.Scope, call.Fingerprint = cmp.Or(call.Scope, "lock"), nil
	a, err := g.begin(ctx, call)
	if err != nil {
		return err
	}
	defer a.end()

	done, err := a.acquire()
	if err != nil {
		return err
	}
	if done != nil {
		return a.refuse(fmt.Errorf("%w: it names completed work, not a lock", ErrConflict))
	}
	if err := a.run(fn); err != nil {
		return err
	}
	a.release()
	return nil
}
