package token

import (
	"context"
	"net/http"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/web"
)

// submission watches a response, to tell whether its token is used up.
type submission struct {
	issuer   *Issuer
	caller   string
	token    string
	next     http.Handler
	place    web.Place
	host     web.Host
	w        http.ResponseWriter
	original *http.Request
	r        *http.Request // the handler's copy

	status   int
	timedOut bool      // an http.TimeoutHandler has answered for the handler
	late     *web.Late // set if the handler returned without answering
}

// Guard implements [web.Request].
func (s *submission) Guard(ctx context.Context, work web.Work) (dedup.Result, error) {
	return dedup.Result{}, s.issuer.redeem(ctx, s.caller, s.token, s.place.Wait, work)
}

// Serve implements [web.Request].
func (s *submission) Serve(ctx context.Context) web.Outcome {
	s.place.Leave()
	watched := &web.HandlerContext{Context: ctx}
	s.r = s.r.WithContext(watched)
	s.next.ServeHTTP(web.Tap(s.w, s.head, s.body), s.r)
	return s.outcome(watched)
}

func succeeded(status int) bool { return status < http.StatusBadRequest }

func (s *submission) head(status int) {
	if s.late != nil {
		s.late.Head(status)
	} else if s.status == 0 {
		s.status = status
	}
}

func (s *submission) body([]byte) { s.timedOut = s.timedOut || web.TimedOut(s.status) }

// outcome judges a handler that has returned.
func (s *submission) outcome(ctx *web.HandlerContext) web.Outcome {
	_, provisional := s.w.(web.GinWriter)
	switch {
	case s.timedOut:
		// Nothing tells when the handler ends or how, so the token is used up.
		s.complain(web.TimeoutCure)
	case s.status == 0 && !s.host.Answered() && ctx.Interrupted():
		return web.Outcome{Err: web.ErrGaveUp}
	case s.status == 0 || provisional:
		s.late = &web.Late{Keep: succeeded, Result: func(web.Answer) []byte { return nil }, Forget: s.restore}
		return s.late.Follow(s.host, s.w, s.original)
	case !succeeded(s.status):
		return web.Outcome{Err: web.ErrNotKept}
	}
	return web.Outcome{}
}

// restore makes the token usable again.
func (s *submission) restore() {
	ctx := context.WithoutCancel(s.original.Context())
	if _, err := s.issuer.guard.Forget(ctx, s.issuer.scope, usedKey(s.token), false); err != nil {
		s.complain("a request failed after its token was used up: " + err.Error())
	}
}

func (s *submission) complain(text string) {
	s.issuer.config.Logger.ErrorContext(s.original.Context(), "token: "+text, "purpose", s.issuer.config.Purpose)
}
