package webtest

import (
	"compress/gzip"
	"context"
	"errors"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gin-gonic/gin"
	"github.com/go-chi/chi/v5"
	chimiddleware "github.com/go-chi/chi/v5/middleware"
	adapter "github.com/gwatts/gin-adapter"
	"github.com/labstack/echo/v4"
	echo5 "github.com/labstack/echo/v5"
	middleware5 "github.com/labstack/echo/v5/middleware"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/deduphttp"
	"github.com/watermilldedup/watermill-dedup/dedup/memstore"
	"github.com/watermilldedup/watermill-dedup/dedup/token"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

func TestMain(m *testing.M) {
	gin.SetMode(gin.ReleaseMode)
	testenv.Main(m)
}

type middleware = func(http.Handler) http.Handler

// ending is a way for a handler to end.
type ending string

const (
	pays      ending = "answers with JSON"
	accepts   ending = "sets only a status"
	isSilent  ending = "writes nothing"
	declines  ending = "returns an error"
	aborts    ending = "sets a failing status"
	explodes  ending = "panics"
	receipt          = `{"paid":true}`
	complaint        = "card declined"
)

// payments decides how each run of a program's one handler ends.
type payments struct {
	first ending // Later runs pay.
	runs  atomic.Int32
	// beforeError, if set, is called before an error is rendered.
	beforeError func()
}

func (p *payments) run() ending {
	if p.runs.Add(1) > 1 {
		return pays
	}
	if p.first == explodes {
		panic("no terminal")
	}
	return p.first
}

func (p *payments) rendering() {
	if p.beforeError != nil {
		p.beforeError()
	}
}

var paid = map[string]bool{"paid": true}

// programs each serve POST /pay, in the manner of their framework.
var programs = map[string]func(middleware, *payments) http.Handler{
	"Echo 4": func(m middleware, p *payments) http.Handler {
		e := echo.New()
		e.HTTPErrorHandler = func(err error, c echo.Context) {
			p.rendering()
			e.DefaultHTTPErrorHandler(err, c)
		}
		e.Use(func(next echo.HandlerFunc) echo.HandlerFunc {
			return func(c echo.Context) error {
				defer func() {
					if recover() != nil {
						c.Error(echo.ErrInternalServerError)
					}
				}()
				return next(c)
			}
		}, echo.WrapMiddleware(m))
		e.POST("/pay", func(c echo.Context) error {
			switch p.run() {
			case accepts:
				return c.NoContent(http.StatusAccepted)
			case isSilent:
				return nil
			case declines:
				return echo.NewHTTPError(http.StatusPaymentRequired, complaint)
			case aborts:
				return c.NoContent(http.StatusPaymentRequired)
			}
			return c.JSON(http.StatusCreated, paid)
		})
		return e
	},
	"Echo 5": func(m middleware, p *payments) http.Handler {
		e := echo5.New()
		e.Logger = slog.New(slog.DiscardHandler)
		e.HTTPErrorHandler = func(c *echo5.Context, err error) {
			p.rendering()
			echo5.DefaultHTTPErrorHandler(false)(c, err)
		}
		// ContextTimeout ends the request's context before the error is rendered.
		e.Use(middleware5.Recover(), middleware5.Gzip(), middleware5.ContextTimeout(time.Minute), echo5.WrapMiddleware(m))
		e.POST("/pay", func(c *echo5.Context) error {
			switch p.run() {
			case accepts:
				return c.NoContent(http.StatusAccepted)
			case isSilent:
				return nil
			case declines:
				return echo5.NewHTTPError(http.StatusPaymentRequired, complaint)
			case aborts:
				return c.NoContent(http.StatusPaymentRequired)
			}
			return c.JSON(http.StatusCreated, paid)
		})
		return e
	},
	"Gin with gin-adapter": func(m middleware, p *payments) http.Handler { return ginProgram(p, adapter.Wrap(m)) },
	"Gin behind a writer of its middleware's": func(m middleware, p *payments) http.Handler {
		type wrapper struct{ gin.ResponseWriter }
		return ginProgram(p, func(c *gin.Context) { c.Writer = &wrapper{c.Writer} }, adapter.Wrap(m))
	},
	"Gin behind a writer of net/http middleware's": func(m middleware, p *payments) http.Handler {
		return ginProgram(p, adapter.Wrap(func(h http.Handler) http.Handler { return wrappingTheWriter(m(h)) }))
	},
	"Gin as a whole": func(m middleware, p *payments) http.Handler { return m(ginProgram(p)) },
	"chi": func(m middleware, p *payments) http.Handler {
		router := chi.NewRouter()
		router.Use(chimiddleware.RequestLogger(quietLog{}), chimiddleware.Recoverer, chimiddleware.Compress(5), chimiddleware.Timeout(time.Minute), m)
		router.Post("/pay", func(w http.ResponseWriter, _ *http.Request) {
			switch p.run() {
			case accepts:
				w.WriteHeader(http.StatusAccepted)
			case declines:
				p.rendering()
				http.Error(w, complaint, http.StatusPaymentRequired)
			case aborts:
				w.WriteHeader(http.StatusPaymentRequired)
			case pays:
				w.Header().Set("Content-Type", "application/json")
				w.WriteHeader(http.StatusCreated)
				_, _ = io.WriteString(w, receipt)
			}
		})
		return router
	},
}

// wrappingTheWriter is middleware whose writer, like many, has no Unwrap.
func wrappingTheWriter(next http.Handler) http.Handler {
	type wrapper struct{ http.ResponseWriter }
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { next.ServeHTTP(wrapper{w}, r) })
}

type quietLog struct{}

func (l quietLog) NewLogEntry(*http.Request) chimiddleware.LogEntry { return l }
func (quietLog) Write(int, int, http.Header, time.Duration, any)    {}
func (quietLog) Panic(any, []byte)                                  {}

func ginProgram(p *payments, inner ...gin.HandlerFunc) http.Handler {
	engine := gin.New()
	engine.Use(gin.RecoveryWithWriter(io.Discard), func(c *gin.Context) {
		c.Next()
		if err := c.Errors.Last(); err != nil {
			p.rendering()
			c.JSON(http.StatusPaymentRequired, gin.H{"error": err.Error()})
		}
	})
	engine.Use(inner...)
	engine.POST("/pay", func(c *gin.Context) {
		switch p.run() {
		case accepts:
			c.Status(http.StatusAccepted)
		case declines:
			_ = c.Error(errors.New(complaint))
		case aborts:
			c.AbortWithStatus(http.StatusPaymentRequired)
		case pays:
			c.JSON(http.StatusCreated, paid)
		}
	})
	return engine
}

func ann(*http.Request) string { return "ann" }

// site is a program behind one of the two middlewares.
type site struct {
	*testenv.Guard
	t          *testing.T
	url, token string
}

func newSite(t *testing.T) *site {
	return &site{t: t, Guard: testenv.NewGuard(t, memstore.New(memstore.Config{}), dedup.Config{})}
}

func (s *site) keys(config deduphttp.Config) middleware {
	config.Caller, config.Logger = ann, s.Log.Logger()
	m, err := deduphttp.New(s.Guard.Guard, config)
	require.NoError(s.t, err)
	return m
}

func (s *site) tokens() middleware {
	issuer, err := token.New(s.Guard.Guard, token.Config{Purpose: "pay", Caller: ann, Logger: s.Log.Logger()})
	require.NoError(s.t, err)
	s.token, err = issuer.Issue(s.t.Context(), "ann")
	require.NoError(s.t, err)
	return issuer.Middleware
}

func (s *site) serve(h http.Handler) {
	server := httptest.NewServer(h)
	s.t.Cleanup(server.Close)
	s.url = server.URL + "/pay"
}

type answer struct {
	status            int
	contentType, body string
	replayed          bool
}

func (s *site) post() answer { return s.postUntil(s.t.Context()) }

func (s *site) postUntil(ctx context.Context) answer {
	r, _ := http.NewRequestWithContext(ctx, http.MethodPost, s.url, nil)
	r.Header = http.Header{"Idempotency-Key": {"k"}, "Idempotency-Token": {s.token}}
	response, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(r)
	if err != nil {
		return answer{body: err.Error()}
	}
	defer response.Body.Close()
	body, _ := io.ReadAll(response.Body)
	return answer{response.StatusCode, response.Header.Get("Content-Type"), strings.TrimSpace(string(body)), response.Header.Get("Idempotent-Replayed") != ""}
}

func (a answer) again() answer {
	a.replayed = true
	return a
}

// together runs a subtest without counting it against -parallel, as these mostly wait.
func together(t *testing.T, wg *sync.WaitGroup, name string, test func(*testing.T)) {
	wg.Go(func() { t.Run(name, test) })
}

// Each program must answer as it does with no middleware. Then a success must
// never run again, and a failure must.
func TestFrameworksAnswerAsTheyDidWithoutTheMiddleware(t *testing.T) {
	t.Parallel()
	var wg sync.WaitGroup
	defer wg.Wait()
	for name, program := range programs {
		for _, first := range []ending{pays, accepts, isSilent, declines, aborts, explodes} {
			together(t, &wg, name+" "+string(first), func(t *testing.T) {
				bare := newSite(t)
				bare.serve(program(func(h http.Handler) http.Handler { return h }, &payments{first: first}))
				want, wantNext := bare.post(), bare.post()
				require.Equal(t, receipt, wantNext.body)
				failed := want.status >= http.StatusBadRequest
				require.Equal(t, first == declines || first == aborts || first == explodes, failed)

				s, p := newSite(t), &payments{first: first}
				s.serve(program(s.keys(deduphttp.Config{Wait: time.Minute}), p))
				assert.Equal(t, want, s.post())
				if failed {
					assert.Equal(t, wantNext, s.post())
					want = wantNext
				}
				assert.Equal(t, want.again(), s.post())
				assert.Equal(t, failed, p.runs.Load() == 2)
				assert.Empty(t, s.Log.String())

				s, p = newSite(t), &payments{first: first}
				s.serve(program(s.tokens(), p))
				assert.Equal(t, failed, s.post().status >= http.StatusBadRequest)
				if failed {
					assert.Equal(t, wantNext, s.post())
				}
				assert.Contains(t, s.post().body, "token_used")
				assert.Equal(t, failed, p.runs.Load() == 2)
			})
		}
	}
}

func TestRetryIsNotToldOfASuccessWhileAnErrorIsRendered(t *testing.T) {
	t.Parallel()
	for name, program := range programs {
		t.Run(name, func(t *testing.T) {
			s, p := newSite(t), &payments{first: declines}
			p.beforeError = func() { assert.Contains(t, s.post().body, "in_progress") }
			s.serve(program(s.keys(deduphttp.Config{Wait: dedup.NoWait}), p))
			assert.Equal(t, http.StatusPaymentRequired, s.post().status)
			assert.Equal(t, http.StatusCreated, s.post().status)
		})
	}
}

func TestErrorThatIsRenderedLongAfterTheClientLeftIsNotReplayed(t *testing.T) {
	t.Parallel()
	var wg sync.WaitGroup
	defer wg.Wait()
	for _, name := range []string{"Echo 4", "Gin with gin-adapter"} {
		together(t, &wg, name, func(t *testing.T) {
			ctx, leave := context.WithCancel(t.Context())
			s, p, ended := newSite(t), &payments{first: declines}, make(chan struct{}, 2)
			p.beforeError = func() {
				leave()
				s.Events.Await(t, 1, dedup.Handled)
			}
			program := programs[name](s.keys(deduphttp.Config{}), p)
			s.serve(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				program.ServeHTTP(w, r)
				ended <- struct{}{}
			}))
			s.postUntil(ctx)
			<-ended
			assert.Equal(t, http.StatusCreated, s.post().status)
		})
	}
}

func TestLateErrorIsReplayedIfItsStatusIsKept(t *testing.T) {
	t.Parallel()
	var wg sync.WaitGroup
	defer wg.Wait()
	for name, program := range programs {
		together(t, &wg, name, func(t *testing.T) {
			s, p := newSite(t), &payments{first: declines}
			s.serve(program(s.keys(deduphttp.Config{Wait: time.Minute, Keep: func(int) bool { return true }}), p))
			first := s.post()
			assert.Contains(t, first.body, complaint)
			assert.Equal(t, first.again(), s.post())
		})
	}
}

// compressing is a Gin writer that sends a gzip stream even for an empty body.
type compressing struct {
	gin.ResponseWriter
	stream *gzip.Writer
}

func (w compressing) Write(p []byte) (int, error) { return w.stream.Write(p) }

func TestGinStatusIsReplayedBehindCompression(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.serve(ginProgram(&payments{first: accepts}, func(c *gin.Context) {
		stream := gzip.NewWriter(c.Writer)
		defer stream.Close()
		c.Header("Content-Encoding", "gzip")
		c.Writer = compressing{c.Writer, stream}
		c.Next()
	}, adapter.Wrap(s.keys(deduphttp.Config{Wait: time.Minute}))))
	first := s.post()
	assert.Equal(t, answer{status: http.StatusAccepted}, first)
	assert.Equal(t, first.again(), s.post())
}

func TestGinsNoContentIsStoredBeforeItIsSent(t *testing.T) {
	t.Parallel()
	s, engine := newSite(t), gin.New()
	engine.POST("/pay", adapter.Wrap(s.keys(deduphttp.Config{Wait: dedup.NoWait})), func(c *gin.Context) { c.Status(http.StatusNoContent) })
	s.serve(engine)
	assert.Equal(t, s.post().again(), s.post())
}

// This adapter is often written by hand. The handlers never see the middleware's writer.
func TestGinAdapterThatKeepsGinsWriter(t *testing.T) {
	t.Parallel()
	for _, first := range []ending{declines, aborts} {
		s, p := newSite(t), &payments{first: first}
		m := s.keys(deduphttp.Config{})
		s.serve(ginProgram(p, func(c *gin.Context) {
			m(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
				c.Request = r
				c.Next()
			})).ServeHTTP(c.Writer, c.Request)
			c.Abort()
		}))
		assert.Equal(t, http.StatusPaymentRequired, s.post().status)
		assert.Equal(t, receipt, s.post().body)
		assert.Contains(t, s.post().body, "response_not_stored")
		assert.EqualValues(t, 2, p.runs.Load())
		assert.Contains(t, s.Log.String(), "use an adapter")
	}
}

func TestGinBodyThatPartlyMissesTheWriterIsNotReplayed(t *testing.T) {
	t.Parallel()
	s, engine := newSite(t), gin.New()
	engine.POST("/pay", adapter.Wrap(s.keys(deduphttp.Config{})), func(c *gin.Context) {
		_, _ = c.Writer.Write([]byte("seen, "))
		_, _ = c.Writer.WriteString("unseen") // The adapter does not pass this on.
	})
	s.serve(engine)
	assert.Equal(t, "seen, unseen", s.post().body)
	assert.Contains(t, s.post().body, "response_not_stored")
}

func TestEchoFailureIsSentAlthoughTheHandlerThenPanics(t *testing.T) {
	t.Parallel()
	s, e := newSite(t), echo5.New()
	e.Logger = slog.New(slog.DiscardHandler)
	e.Use(middleware5.Recover(), echo5.WrapMiddleware(s.keys(deduphttp.Config{})))
	e.POST("/pay", func(c *echo5.Context) error {
		_ = c.NoContent(http.StatusPaymentRequired)
		panic("no terminal")
	})
	s.serve(e)
	assert.Equal(t, http.StatusPaymentRequired, s.post().status)
}

func TestUnknownFrameworkThatRendersLateOnOurWriter(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	m := s.keys(deduphttp.Config{})
	s.serve(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		m(http.HandlerFunc(func(inner http.ResponseWriter, _ *http.Request) { w = inner })).ServeHTTP(w, r)
		http.Error(w, complaint, http.StatusPaymentRequired)
	}))
	for range 2 {
		assert.Equal(t, answer{status: http.StatusPaymentRequired, contentType: "text/plain; charset=utf-8", body: complaint}, s.post())
	}
}
