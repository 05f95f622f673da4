// Package deduphttp is net/http middleware for the Idempotency-Key header, as
// the IETF draft describes it. The first POST, PUT, PATCH or DELETE with a key
// runs; a retry gets the same response, marked Idempotent-Replayed.
//
// Refusals are RFC 9457 problem documents: 400 for a missing or bad key, 403 for
// an unknown caller, 409 if the first request outlasts the wait, 410 if its
// response could not be kept, 413 for a large body, 422 for a key used for another
// request, and 503 when the store is down.
package deduphttp

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"time"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/web"
)

// Config sets up the middleware. Only Caller is required.
type Config struct {
	// Caller returns who is asking, as authentication has established it. A
	// record belongs to its caller, method and path. An empty caller is refused.
	Caller func(*http.Request) string
	// Scope names these endpoints in the store and in metrics. Default "http".
	Scope string
	// AllowKeyless lets a request without a key run, unguarded.
	AllowKeyless bool
	// Wait is how long a retry waits for the first request before its 409.
	// Default 5 s; dedup.NoWait for none.
	Wait time.Duration
	// MaxWaiters is how many requests may wait at once, for the store or for a
	// first request. Past it, a retry gets its 409 at once. Default 1,024.
	MaxWaiters int
	// Lease and Retention override the Guard's.
	Lease, Retention time.Duration
	// MaxBody is the largest request body. Default 1 MiB.
	MaxBody int
	// MaxResponse is the largest response body that is stored, at most 7 MiB. A
	// larger one still never runs twice. Default 1 MiB.
	MaxResponse int
	// Keep says whether a response with this status is stored. Otherwise the key
	// is released and a retry runs again. Default every status below 400.
	Keep func(status int) bool
	// Logger gets the errors behind a 500, and mistakes in the order of
	// middleware. Default slog.Default().
	Logger *slog.Logger
}

// maxResponse leaves room in a record for the headers.
const maxResponse = dedup.MaxResult - 1<<20

func (c *Config) prepare() error {
	c.Scope = cmp.Or(c.Scope, "http")
	c.Wait = cmp.Or(c.Wait, 5*time.Second)
	c.MaxWaiters = cmp.Or(c.MaxWaiters, web.DefaultMaxWaiters)
	c.MaxBody = cmp.Or(c.MaxBody, 1<<20)
	c.MaxResponse = cmp.Or(c.MaxResponse, 1<<20)
	c.Logger = cmp.Or(c.Logger, slog.Default())
	if c.Keep == nil {
		c.Keep = func(status int) bool { return status < http.StatusBadRequest }
	}
	switch {
	case c.Caller == nil:
		return errors.New("deduphttp: Config.Caller is required, so that nobody is served another's response")
	case c.MaxBody < 0 || c.MaxWaiters < 0 || c.Lease < 0 || c.Retention < 0:
		return errors.New("deduphttp: Config.MaxBody, MaxWaiters, Lease and Retention must not be negative")
	case c.MaxResponse < 0 || c.MaxResponse > maxResponse:
		return fmt.Errorf("deduphttp: Config.MaxResponse is %d; it must be between 1 and %d", c.MaxResponse, maxResponse)
	case len(c.Scope) > dedup.MaxName:
		return fmt.Errorf("deduphttp: Config.Scope may have %d bytes", dedup.MaxName)
	}
	return nil
}

// New returns the middleware. Put it inside authentication.
//
// A handler behind it is not cancelled when its client disconnects: it runs to
// the end, so that the retry finds its whole response.
//
// The middleware panics if it is given an [http.TimeoutHandler], which belongs
// outside it.
func New(guard *dedup.Guard, config Config) (func(http.Handler) http.Handler, error) {
	if guard == nil {
		return nil, errors.New("deduphttp: the guard is nil")
	}
	if err := config.prepare(); err != nil {
		return nil, err
	}
	rs := records{do: guard.Do, inspect: guard.Inspect}
	waiters := &web.Waiters{Max: config.MaxWaiters, Wait: config.Wait}
	return func(next http.Handler) http.Handler {
		web.RefuseTimeoutHandler("deduphttp", next)
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if config.unguarded(r) {
				next.ServeHTTP(w, r)
				return
			}
			config.serve(w, r, func(ctx context.Context, x *exchange) (dedup.Result, error) {
				x.records, x.guard, x.next, x.host = rs, guard, next, web.HostOf(w)
				x.place = waiters.Enter()
				defer x.place.Leave()
				x.call.Wait = x.place.Wait
				return x.host.Run(ctx, x)
			})
		})
	}, nil
}

// Inbox is what [NewTx] needs of an *inbox.Inbox.
type Inbox interface {
	Do(ctx context.Context, call dedup.Call, fn func(context.Context, *sql.Tx) ([]byte, error)) (dedup.Result, error)
}

// TxHandler is an HTTP handler that works in a transaction. An error rolls it
// back and gives a 500, or another run after a deadlock.
type TxHandler func(w http.ResponseWriter, r *http.Request, tx *sql.Tx) error

// NewTx returns a handler that commits handler's writes, the key and the response
// in one transaction of in, so that no crash can separate them. A status that is
// not kept rolls back. Nothing is sent before the commit, so Flush does nothing,
// and a concurrent retry waits for the first request, within the inbox's Timeout,
// in place of a 409. Every request needs a key, whatever its method.
func NewTx(in Inbox, config Config, handler TxHandler) (http.Handler, error) {
	if in == nil || handler == nil || config.AllowKeyless || config.Wait != 0 || config.MaxWaiters != 0 || config.Lease != 0 {
		return nil, errors.New("deduphttp: NewTx needs an inbox and a handler, and has no use for AllowKeyless, Wait, MaxWaiters or Lease")
	}
	if err := config.prepare(); err != nil {
		return nil, err
	}
	var inspect inspectFunc
	if readable, ok := in.(inspector); ok {
		inspect = readable.Inspect
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		config.serve(w, r, func(ctx context.Context, x *exchange) (dedup.Result, error) {
			var tx *sql.Tx
			do := func(ctx context.Context, call dedup.Call, work web.Work) (dedup.Result, error) {
				return in.Do(ctx, call, func(ctx context.Context, begun *sql.Tx) ([]byte, error) {
					tx = begun
					return work(ctx)
				})
			}
			x.records = records{do, inspect}
			return x.Guard(ctx, func(ctx context.Context) ([]byte, error) {
				w, r := x.begin(ctx)
				if err := handler(w, r, tx); err != nil {
					return nil, err
				}
				outcome := x.outcome()
				return outcome.Result, outcome.Err
			})
		})
	}), nil
}

func (c *Config) unguarded(r *http.Request) bool {
	return !web.Unsafe(r.Method) || c.AllowKeyless && len(r.Header[keyHeader])+len(r.Header[oldKeyHeader]) == 0
}

// serve translates the outcome of do into a response.
func (c *Config) serve(w http.ResponseWriter, r *http.Request, do func(context.Context, *exchange) (dedup.Result, error)) {
	x, refusal := c.read(w, r)
	if refusal != nil {
		refusal.Write(w)
		return
	}
	ctx, cancel := web.Detach(r)
	defer cancel()
	defer x.end()

	result, err := do(ctx, x)
	if err == nil && result.Replayed {
		err = replay(w, r, result.Data)
	} else if err == nil || errors.Is(err, web.ErrNotKept) {
		x.recorder.finish()
		return
	}
	if err != nil {
		if web.ProblemOf(err).Status == http.StatusInternalServerError {
			c.Logger.ErrorContext(ctx, "deduphttp: a request failed", "scope", c.Scope, "key", x.call.Key, "error", err)
		}
		if x.recorder != nil {
			x.recorder.discard()
		}
		x.host.Fail(w, err)
	}
}
