// Package token issues one-time tokens, for forms and other clients that cannot
// be trusted to make a key of their own. A token is bound to a caller and a
// purpose, expires, and can be redeemed once. It works on every store.
package token

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"time"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/stableid"
	"github.com/watermilldedup/watermill-dedup/internal/web"
)

// Why a token is refused.
var (
	ErrUnknown     = errors.New("token: it was not issued for this purpose, or expired long ago")
	ErrExpired     = errors.New("token: it has expired")
	ErrUsed        = errors.New("token: it has already been used")
	ErrWrongCaller = errors.New("token: it was issued to someone else")
)

const (
	scopePrefix = "token:"
	maxToken    = 64
	// afterlife is how long a token's record outlives it, so that it is refused
	// as expired rather than unknown. It is part of the stored format.
	afterlife = time.Hour
)

// Config sets up an [Issuer]. Only Purpose is required.
type Config struct {
	// Purpose is what the tokens are for, such as "checkout".
	Purpose string
	// TTL is how long a token can be redeemed. Default 30 min.
	TTL time.Duration
	// Wait is how long a submission waits for another with the same token to
	// succeed or fail. Default 10 s; dedup.NoWait for none. At most 1,024
	// submissions wait in [Issuer.Middleware] at once.
	Wait time.Duration
	// Caller tells [Issuer.Middleware] who is asking. An empty caller is refused.
	Caller func(*http.Request) string
	// Header and Field are where [Issuer.Middleware] looks for the token.
	// Default "Idempotency-Token" and "idempotency_token".
	Header, Field string
	// Logger gets mistakes in the order of middleware. Default slog.Default().
	Logger *slog.Logger
}

// Issuer issues and redeems the tokens of one purpose.
type Issuer struct {
	guard   *dedup.Guard
	config  Config
	scope   string
	waiters *web.Waiters
}

// New returns an Issuer that keeps its tokens, hashed, in guard's store.
func New(guard *dedup.Guard, config Config) (*Issuer, error) {
	config.TTL = cmp.Or(config.TTL, 30*time.Minute)
	config.Wait = cmp.Or(config.Wait, 10*time.Second)
	config.Header = http.CanonicalHeaderKey(cmp.Or(config.Header, "Idempotency-Token"))
	config.Field = cmp.Or(config.Field, "idempotency_token")
	config.Logger = cmp.Or(config.Logger, slog.Default())
	switch limit := dedup.MaxName - len(scopePrefix); {
	case guard == nil:
		return nil, errors.New("token: the guard is nil")
	case config.Purpose == "" || len(config.Purpose) > limit:
		return nil, fmt.Errorf("token: Config.Purpose is required, and may have %d bytes", limit)
	case config.TTL < time.Millisecond:
		return nil, fmt.Errorf("token: Config.TTL is %v; it must be at least 1ms", config.TTL)
	}
	waiters := &web.Waiters{Max: web.DefaultMaxWaiters, Wait: config.Wait}
	return &Issuer{guard: guard, config: config, scope: scopePrefix + config.Purpose, waiters: waiters}, nil
}

// A token has two records: that it was issued, and to whom, and that it was used.
func issuedKey(token string) string { return "issued:" + stableid.UUID(token) }
func usedKey(token string) string   { return "used:" + stableid.UUID(token) }

func holder(token, caller string) []byte { return []byte(stableid.UUID(token, caller)) }

var errNoCaller = errors.New("token: the caller is empty")

// Issue returns a new token for caller. It returns dedup.ErrUnavailable if the
// store is down.
func (i *Issuer) Issue(ctx context.Context, caller string) (string, error) {
	if caller == "" {
		return "", errNoCaller
	}
	token := rand.Text()
	call := dedup.Call{Scope: i.scope, Key: issuedKey(token), Retention: i.config.TTL + afterlife}
	result, err := i.guard.Do(ctx, call, func(context.Context) ([]byte, error) { return holder(token, caller), nil })
	if err != nil {
		return "", err
	}
	if result.Unrecorded {
		return "", fmt.Errorf("%w: the token could not be stored", dedup.ErrUnavailable)
	}
	i.report(ctx, dedup.TokenIssued, nil)
	return token, nil
}

// Redeem runs fn if token is caller's, unexpired and unused. If fn succeeds the
// token is used up; if it fails or panics, the token stays usable.
//
// It refuses with [ErrUnknown], [ErrWrongCaller], [ErrExpired] or [ErrUsed], or
// with dedup.ErrBusy if another submission outlasts Config.Wait.
func (i *Issuer) Redeem(ctx context.Context, caller, token string, fn func(ctx context.Context) error) error {
	return i.redeem(ctx, caller, token, i.config.Wait, func(ctx context.Context) ([]byte, error) { return nil, fn(ctx) })
}

func (i *Issuer) redeem(ctx context.Context, caller, token string, wait time.Duration, work web.Work) error {
	ran := false
	left, err := i.check(ctx, caller, token)
	if err == nil {
		var result dedup.Result
		result, err = i.guard.Do(ctx, dedup.Call{Scope: i.scope, Key: usedKey(token), Retention: left + afterlife, Wait: wait},
			func(ctx context.Context) ([]byte, error) {
				ran = true
				return work(ctx)
			})
		if result.Replayed {
			err = ErrUsed
		}
	}
	switch {
	case err == nil:
		i.report(ctx, dedup.TokenRedeemed, nil)
	case !ran && !errors.Is(err, dedup.ErrUnavailable):
		i.report(ctx, dedup.TokenRefused, err)
	}
	return err
}

// check returns how long token has left, by the store's clock.
func (i *Issuer) check(ctx context.Context, caller, token string) (time.Duration, error) {
	if token == "" || len(token) > maxToken {
		return 0, ErrUnknown
	}
	issued, err := i.guard.Inspect(ctx, i.scope, issuedKey(token))
	switch {
	case err != nil:
		return 0, err
	case issued.State != dedup.Done:
		return 0, ErrUnknown
	case !bytes.Equal(issued.Result, holder(token, caller)):
		return 0, ErrWrongCaller
	case issued.TTL > afterlife:
		return issued.TTL - afterlife, nil
	}
	used, err := i.guard.Inspect(ctx, i.scope, usedKey(token))
	if used.State == dedup.Done {
		return 0, ErrUsed
	}
	return 0, cmp.Or(err, ErrExpired)
}

func (i *Issuer) report(ctx context.Context, outcome dedup.Outcome, err error) {
	i.guard.Observe(ctx, dedup.Event{ID: dedup.ID{Scope: i.scope}, Outcome: outcome, Err: err})
}
