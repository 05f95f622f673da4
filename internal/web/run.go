package web

import (
	"context"
	"errors"

	"github.com/watermilldedup/watermill-dedup/dedup"
)

// Work is the function of a [dedup.Guard.Do].
type Work = func(context.Context) ([]byte, error)

// Outcome is how a handler ended: with a result to store, with an error that
// releases its key, or without an answer.
type Outcome struct {
	Result []byte
	Err    error
	Late   *Late
}

// Request is a request that a middleware guards.
type Request interface {
	// Guard runs work, at most once, under the request's key.
	Guard(ctx context.Context, work Work) (dedup.Result, error)
	// Serve runs the handler.
	Serve(ctx context.Context) Outcome
}

var errPanicked = errors.New("the handler panicked")

// Run serves r under its guard.
//
// If the handler leaves the answer to a host that answers late, Run returns at once, as
// the host cannot answer before then. The key stays claimed until it has.
func (h Host) Run(ctx context.Context, r Request) (dedup.Result, error) {
	if h.AnswersLate() {
		return runApart(ctx, r)
	}
	return r.Guard(ctx, func(ctx context.Context) ([]byte, error) {
		outcome := r.Serve(ctx)
		if outcome.Late != nil {
			return outcome.Late.settle()
		}
		return outcome.Result, outcome.Err
	})
}

// runApart gives the guard a goroutine that can outlive the call. The handler stays on
// the caller's, where its panics belong.
func runApart(ctx context.Context, r Request) (dedup.Result, error) {
	var (
		claimed = make(chan context.Context)
		served  = make(chan Outcome)
		ended   = make(chan struct{})
		result  dedup.Result
		err     error
	)
	go func() {
		defer close(ended)
		result, err = r.Guard(ctx, func(ctx context.Context) ([]byte, error) {
			claimed <- ctx
			outcome := <-served
			if outcome.Late != nil {
				outcome.Late.await()
				return outcome.Late.settle()
			}
			return outcome.Result, outcome.Err
		})
	}()

	outcome := Outcome{Err: errPanicked}
	select {
	case <-ended:
	case ctx := <-claimed:
		func() {
			defer func() {
				if outcome.Late != nil {
					outcome.Late.ended = ended
				}
				served <- outcome
				if outcome.Late == nil {
					<-ended
				}
			}()
			outcome = r.Serve(ctx)
		}()
	}
	if outcome.Late != nil {
		return dedup.Result{}, nil
	}
	return result, err
}
