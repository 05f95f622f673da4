package webtest

import (
	"context"
	"encoding/json"
	"io"
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gin-gonic/gin"
	adapter "github.com/gwatts/gin-adapter"
	"github.com/labstack/echo/v4"
	middleware4 "github.com/labstack/echo/v4/middleware"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/deduphttp"
)

const limit = 300 * time.Millisecond

// eachMiddleware runs test with the middleware for keys, and with that for tokens.
func eachMiddleware(t *testing.T, test func(t *testing.T, s *site, m middleware)) {
	t.Run("keys", func(t *testing.T) {
		t.Parallel()
		s := newSite(t)
		test(t, s, s.keys(deduphttp.Config{}))
	})
	t.Run("tokens", func(t *testing.T) {
		t.Parallel()
		s := newSite(t)
		test(t, s, s.tokens())
	})
}

// slowPayment takes effect once it is let go, whatever has become of its context.
type slowPayment struct {
	letGo   chan struct{}
	body    string
	effects atomic.Int32
}

func (p *slowPayment) ServeHTTP(w http.ResponseWriter, _ *http.Request) {
	p.effects.Add(1)
	<-p.letGo
	if p.body != "" {
		_, _ = io.WriteString(w, p.body)
	}
}

func TestTimeoutHandlerOutside(t *testing.T) {
	t.Parallel()
	for name, body := range map[string]string{"with a body": receipt, "silent": ""} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			eachMiddleware(t, func(t *testing.T, s *site, m middleware) {
				p, issued := &slowPayment{letGo: make(chan struct{}), body: body}, s.Events.Count(dedup.Handled)
				s.serve(http.TimeoutHandler(m(p), limit, "too slow"))
				for range 3 {
					assert.NotEqual(t, http.StatusOK, s.post().status)
				}
				close(p.letGo)
				s.Events.Await(t, issued+1, dedup.Handled, dedup.Failed)
				if got := s.post(); s.token == "" {
					assert.Equal(t, []any{body, true}, []any{got.body, got.replayed})
				} else {
					assert.Contains(t, got.body, "token_used")
				}
				assert.EqualValues(t, 1, p.effects.Load())
			})
		})
	}
}

func TestTimeoutHandlerInsideIsRefused(t *testing.T) {
	t.Parallel()
	eachMiddleware(t, func(t *testing.T, _ *site, m middleware) {
		defer func() { assert.Contains(t, recover(), "put it outside") }()
		m(http.TimeoutHandler(http.NotFoundHandler(), limit, ""))
	})
}

func behindAMux(h http.Handler) http.Handler {
	mux := http.NewServeMux()
	mux.Handle("/", h)
	return mux
}

func TestTimeoutHandlerHiddenInsideRunsNothingTwice(t *testing.T) {
	t.Parallel()
	for name, hide := range map[string]func(middleware, http.Handler) http.Handler{
		"by a mux": func(m middleware, h http.Handler) http.Handler { return m(behindAMux(h)) },
		"by Gin": func(m middleware, h http.Handler) http.Handler {
			engine := gin.New()
			engine.POST("/pay", adapter.Wrap(m), gin.WrapH(h))
			return engine
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			eachMiddleware(t, func(t *testing.T, s *site, m middleware) {
				p := &slowPayment{letGo: make(chan struct{}), body: receipt}
				defer close(p.letGo)
				s.serve(hide(m, http.TimeoutHandler(p, limit, "too slow")))
				assert.Equal(t, "too slow", s.post().body)
				for range 2 {
					assert.Regexp(t, "outcome_unknown|token_used", s.post().body)
				}
				assert.EqualValues(t, 1, p.effects.Load())
				assert.Contains(t, s.Log.String(), "put it outside")
			})
		})
	}
}

// Echo 4's Timeout renders an error on a writer that the middleware never sees.
func TestErrorBehindEchosTimeoutIsNotReplayedAsASuccess(t *testing.T) {
	t.Parallel()
	eachMiddleware(t, func(t *testing.T, s *site, m middleware) {
		e := echo.New()
		e.Use(middleware4.TimeoutWithConfig(middleware4.TimeoutConfig{Timeout: time.Minute}), echo.WrapMiddleware(m)) //nolint:staticcheck // It is deprecated, but common.
		e.POST("/pay", func(echo.Context) error { return echo.NewHTTPError(http.StatusPaymentRequired, complaint) })
		s.serve(e)
		assert.Equal(t, http.StatusPaymentRequired, s.post().status)
		assert.Regexp(t, "outcome_unknown|token_used", s.post().body)
		assert.Contains(t, s.Log.String(), "ContextTimeout")
	})
}

func withDeadline(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		ctx, cancel := context.WithTimeout(r.Context(), limit)
		defer cancel()
		next.ServeHTTP(w, r.WithContext(ctx))
	})
}

// Clients try again after a 503, and give up at a 409.
func TestWaitThatADeadlineEndsCanBeRetried(t *testing.T) {
	t.Parallel()
	s, p := newSite(t), &slowPayment{letGo: make(chan struct{}), body: receipt}
	s.serve(withDeadline(s.keys(deduphttp.Config{Wait: time.Minute})(p)))
	first := make(chan answer)
	go func() { first <- s.post() }()
	s.Events.Await(t, 1, dedup.Started)
	assert.Equal(t, http.StatusServiceUnavailable, s.post().status)
	close(p.letGo)
	assert.Equal(t, receipt, (<-first).body)
}

func TestInterruptedHandlerGetsOneAnswer(t *testing.T) {
	t.Parallel()
	for name, program := range map[string]func(middleware) http.Handler{
		"Echo": func(m middleware) http.Handler {
			e := echo.New()
			e.POST("/pay", func(c echo.Context) error {
				<-c.Request().Context().Done()
				return c.Request().Context().Err()
			}, echo.WrapMiddleware(m))
			return e
		},
		"Gin": func(m middleware) http.Handler {
			return ginProgram(&payments{}, adapter.Wrap(m), func(c *gin.Context) {
				<-c.Request.Context().Done()
				_ = c.Error(c.Request.Context().Err())
				c.Abort()
			})
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			eachMiddleware(t, func(t *testing.T, s *site, m middleware) {
				s.serve(withDeadline(program(m)))
				got := s.post()
				assert.GreaterOrEqual(t, got.status, http.StatusBadRequest)
				assert.True(t, json.Valid([]byte(got.body)), got.body)
				assert.Equal(t, got, s.post(), "the key is released")
			})
		})
	}
}

func TestHandlersOwn503IsNotTakenForATimeout(t *testing.T) {
	t.Parallel()
	eachMiddleware(t, func(t *testing.T, s *site, m middleware) {
		s.serve(m(behindAMux(http.TimeoutHandler(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			w.WriteHeader(http.StatusServiceUnavailable)
			_, _ = io.WriteString(w, "closed")
		}), time.Minute, ""))))
		for range 2 {
			require.Equal(t, "closed", s.post().body)
		}
	})
}
