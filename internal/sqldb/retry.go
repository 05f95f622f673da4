package sqldb

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/watermilldedup/watermill-dedup/internal/usercode"
)

// retryFor bounds how long conflicts are retried.
const retryFor = 30 * time.Second

// Conflict reports whether err is a deadlock, a serialization failure or a lock
// timeout, after which the transaction can simply be run again.
func Conflict(err error) bool {
	return err != nil && matches(err, []string{"40001", "40P01"},
		"Error 1213 (", "Error 1205 (", "Error 1020 (", "database is locked", "database table is locked")
}

func missingTable(err error) bool {
	return matches(err, []string{"42P01"}, "Error 1146 (", "no such table") || missingSchema(err)
}

func missingSchema(err error) bool {
	return matches(err, []string{"3F000"}, "Error 1049 (")
}

// ReadOnly reports whether err says that the server takes no writes, as a
// primary does once it has been replaced.
func ReadOnly(err error) bool {
	return err != nil && matches(err, []string{"25006"}, "Error 1290 (", "Error 1792 (", "Error 1836 (")
}

// matches reports whether err has one of PostgreSQL's states, or one of texts.
// The other drivers' codes are fields, out of reach without importing them.
func matches(err error, states []string, texts ...string) bool {
	var postgres interface{ SQLState() string }
	if errors.As(err, &postgres) {
		state := ""
		// The error may be a handler's, and a nil pointer.
		_ = usercode.Call(func() error {
			state = postgres.SQLState()
			return nil
		})
		return slices.Contains(states, state)
	}
	return slices.ContainsFunc(texts, func(text string) bool { return strings.Contains(err.Error(), text) })
}

// Retry calls try, and again with growing pauses while it ends in a [Conflict].
func Retry(ctx context.Context, try func() error) error {
	return RetryIf(ctx, retryFor, Conflict, try)
}

// RetryIf calls try, and again for up to limit while its error is transient. It
// returns try's last error.
func RetryIf(ctx context.Context, limit time.Duration, transient func(error) bool, try func() error) error {
	err := try()
	if err == nil || !transient(err) {
		return err
	}
	pauses := &backoff.ExponentialBackOff{InitialInterval: time.Millisecond, RandomizationFactor: 0.9, Multiplier: 1.6, MaxInterval: 250 * time.Millisecond}
	_, _ = backoff.Retry(ctx, func() (struct{}, error) {
		err = try()
		if err != nil && transient(err) {
			return struct{}{}, errAgain
		}
		return struct{}{}, nil
	}, backoff.WithBackOff(pauses), backoff.WithMaxElapsedTime(limit))
	return err
}

var errAgain = errors.New("try again")
