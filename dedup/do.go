package dedup

import (
	"context"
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
	// Unrecorded means that the function ran, but the store does not have its
	// completion: it failed, or another owner had taken the key. The Guard keeps
	// trying to store it, unless the function used watermill-sql's transaction.
	Unrecorded bool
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
	a, err := g.begin(ctx, call, time.Now())
	if err != nil {
		return Result{}, err
	}
	defer a.end()

	done, err := a.acquire(nil)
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
	if a.inTransaction() {
		a.release()
		a.reportInTransaction()
		return Result{Data: data, Unrecorded: true}, nil
	}
	stored := a.complete(record.ForResult(data))
	return Result{Data: data, Unrecorded: !stored}, nil
}

func resultOf(body record.Body) ([]byte, error) {
	if body.Kind == record.Dropped {
		return nil, ErrResultTooLarge
	}
	return body.Result(), nil
}
