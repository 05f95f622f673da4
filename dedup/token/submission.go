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

	status  int
	timeout web.TimeoutWatch
	late    *web.Late // set if the handler returned without answering
	// gaveUp is set if the middleware answers for the handler. Echo would go on to
	// add the handler's error to that answer.
	gaveUp bool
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
	s.next.ServeHTTP(web.Tap(web.Mutable(s.w, &s.gaveUp), s.head, s.body), s.r)
	return s.outcome(watched)
}

func succeeded(status int) bool { return status < http.StatusBadRequest }

func (s *submission) head(status int) {
	if s.late != nil {
		s.late.Head(status)
	} else if s.status == 0 {
		s.status = status
		s.timeout.Head(status)
	}
}

func (s *submission) body([]byte) { s.timeout.Body(s.status) }

// outcome judges a handler that has returned.
func (s *submission) outcome(ctx *web.HandlerContext) web.Outcome {
	switch {
	case s.timeout.Fired():
		// Nothing tells when the handler ends or how, so the token is used up.
		s.complain(web.TimeoutCure)
	case s.status == 0 && !s.host.Answered() && ctx.Interrupted():
		s.gaveUp = true
		return web.Outcome{Err: web.ErrGaveUp}
	case s.status == 0 || s.host.Gin() != nil: // Gin's status can still be replaced.
		s.late = &web.Late{Keep: succeeded, Result: s.useUp, Forget: s.restore}
		return s.late.Follow(s.host, s.w, s.original)
	case !succeeded(s.status):
		return web.Outcome{Err: web.ErrNotKept}
	}
	return web.Outcome{}
}

// useUp returns the record of a used token, which is empty.
func (s *submission) useUp(answer web.Answer) []byte {
	if answer.Unknown {
		s.complain(web.UnknownCure)
	}
	return nil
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
