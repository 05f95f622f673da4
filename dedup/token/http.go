package token

import (
	"errors"
	"net/http"

	"github.com/watermilldedup/watermill-dedup/internal/web"
)

var refusals = map[error]web.Problem{
	ErrUnknown:     {Status: http.StatusForbidden, Code: "token_unknown", Detail: "The token is not known."},
	ErrWrongCaller: {Status: http.StatusForbidden, Code: "token_wrong_caller", Detail: "The token was issued to someone else."},
	ErrExpired:     {Status: http.StatusGone, Code: "token_expired", Detail: "The token has expired."},
	ErrUsed:        {Status: http.StatusConflict, Code: "token_used", Detail: "The token has already been used."},
}

// Middleware is net/http middleware that redeems a token, from a header or a
// form field, for each POST, PUT, PATCH and DELETE. A status of 400 or more
// leaves the token usable. Refusals are RFC 9457 problem documents. It panics if
// Config.Caller is not set, or if next is an [http.TimeoutHandler], which belongs
// outside it.
func (i *Issuer) Middleware(next http.Handler) http.Handler {
	if i.config.Caller == nil {
		panic("token: Middleware needs Config.Caller")
	}
	web.RefuseTimeoutHandler("token", next)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if web.Unsafe(r.Method) {
			i.serve(w, r, next)
		} else {
			next.ServeHTTP(w, r)
		}
	})
}

func (i *Issuer) serve(w http.ResponseWriter, original *http.Request, next http.Handler) {
	caller := i.config.Caller(original)
	if caller == "" {
		web.NoCaller.Write(w)
		return
	}
	ctx, cancel := web.Detach(original)
	defer cancel()
	s := &submission{issuer: i, caller: caller, next: next, host: web.HostOf(w), w: w, original: original, r: original.WithContext(ctx)}
	defer func() { web.RemoveUploads(s.r, original) }()

	s.token = s.r.Header.Get(i.config.Header)
	if s.token == "" {
		s.token = s.r.PostFormValue(i.config.Field)
	}
	if s.token == "" {
		web.Problem{Status: http.StatusBadRequest, Code: "token_missing", Detail: "This request needs a one-time token."}.Write(w)
		return
	}

	s.place = i.waiters.Enter()
	defer s.place.Leave()
	_, err := s.host.Run(ctx, s)
	if err == nil || errors.Is(err, web.ErrNotKept) {
		return
	}
	for reason, refusal := range refusals {
		if errors.Is(err, reason) {
			refusal.Write(w)
			return
		}
	}
	s.host.Fail(w, err)
}
