package dedup

import (
	"errors"
	"time"

	"github.com/watermilldedup/watermill-dedup/internal/usercode"
)

// Verdict is what a handler's error asks to be done with its message.
type Verdict struct {
	Kind VerdictKind
	// Delay is the wait that [Defer] or [RetryAfter] asked for.
	Delay time.Duration
	// Refusal marks a deferral by a Guard or an inbox, such as [ErrBusy]. It says
	// nothing about the message, and its Delay is only a suggestion.
	Refusal bool
}

// VerdictKind is the kind of a [Verdict].
type VerdictKind uint8

// The kinds of verdict.
const (
	VerdictDone       VerdictKind = iota // there was no error
	VerdictRetry                         // a plain error: spend an attempt, and follow the schedule
	VerdictRetryAfter                    // spend an attempt, and come back after Delay
	VerdictDefer                         // spend no attempt, and come back after Delay
	VerdictPermanent                     // no retry will help
)

// Defer marks err as a reason to come back after d, without spending an
// attempt. It returns nil for nil. A negative d counts as zero.
func Defer(err error, d time.Duration) error {
	return withVerdict(err, Verdict{Kind: VerdictDefer, Delay: max(d, 0)})
}

// RetryAfter marks err as a failed attempt that is retried after d, in place of
// the schedule's next delay. It returns nil for nil. A negative d counts as zero.
func RetryAfter(err error, d time.Duration) error {
	return withVerdict(err, Verdict{Kind: VerdictRetryAfter, Delay: max(d, 0)})
}

// Permanent marks err as one that no retry will cure, so that the consumer
// parks its message at once. It returns nil for nil.
func Permanent(err error) error {
	return withVerdict(err, Verdict{Kind: VerdictPermanent})
}

// VerdictOf returns the verdict that err carries. If it carries several, the
// outermost wins.
func VerdictOf(err error) Verdict {
	if err == nil {
		return Verdict{Kind: VerdictDone}
	}
	if marked, ok := errors.AsType[*verdictError](err); ok {
		return marked.verdict
	}
	return Verdict{Kind: VerdictRetry}
}

// IsPermanent reports whether err's verdict is that of [Permanent].
func IsPermanent(err error) bool { return VerdictOf(err).Kind == VerdictPermanent }

type verdictError struct {
	error
	verdict Verdict
}

func (e *verdictError) Unwrap() error { return e.error }

func withVerdict(err error, verdict Verdict) error {
	if err == nil {
		return nil
	}
	return &verdictError{error: usercode.Error(err), verdict: verdict}
}

// refusal returns a sentinel for an obstacle that is not the message's fault.
func refusal(text string) error {
	return withVerdict(errors.New(text), Verdict{Kind: VerdictDefer, Delay: time.Second, Refusal: true})
}
