package dedup

import "errors"

// Errors that are not the work's fault. Each carries the verdict of [Defer], so
// a handler that returns one spends no attempt.
var (
	// ErrBusy means that another owner held the key for the whole wait.
	ErrBusy = refusal("dedup: another owner is working on this key")
	// ErrUnavailable means that the store failed or did not answer in time.
	ErrUnavailable = refusal("dedup: the store is unavailable")
	// ErrClosed means that the Guard has been closed.
	ErrClosed = refusal("dedup: the guard is closed")
	// ErrLeaseLost is the cause with which a handler's context is cancelled
	// when its claim cannot be kept.
	ErrLeaseLost = refusal("dedup: the lease was lost")
)

// Errors that count as a failed attempt.
var (
	// ErrRanTooLong is the cause with which a handler's context is cancelled
	// after Config.MaxRun.
	ErrRanTooLong = errors.New("dedup: the handler ran for longer than Config.MaxRun")
	// ErrNacked stands for a nack that came without an error.
	ErrNacked = errors.New("the message was nacked")
)

// Errors that no retry will cure. [IsPermanent] is true of each.
var (
	// ErrNoKey means that the work has no idempotency key.
	ErrNoKey = Permanent(errors.New("dedup: no idempotency key"))
	// ErrTooLong means that a key is past [MaxKey], or a name past [MaxName].
	ErrTooLong = Permanent(errors.New("dedup: identifier too long"))
	// ErrConflict means that the key was first used for different content.
	ErrConflict = Permanent(errors.New("dedup: the key was already used for different content; give new work a new key"))
	// ErrCorrupt means that the store holds something else under the key.
	ErrCorrupt = Permanent(errors.New("dedup: the stored record is unreadable; forget the key to run it again"))
	// ErrResultTooLarge means that the work is done, but its result was past
	// [MaxResult] and cannot be replayed.
	ErrResultTooLarge = Permanent(errors.New("dedup: the work is done, but its result was too large to store"))
)
