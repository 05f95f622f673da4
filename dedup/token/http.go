package token

import (
	"context"
	"errors"
	"net/http"

	"github.com/felixge/httpsnoop"

	"github.com/watermilldedup/watermill-dedup/internal/web"
)

var errFailed = errors.New("token: the handler answered with an error")

var refusals = map[error]web.Problem{
	ErrUnknown:     {Status: http.StatusForbidden, Code: "token_unknown", Detail: "The token is not known."},
	ErrWrongCaller: {Status: http.StatusForbidden, Code: "token_wrong_caller", Detail: "The token was issued to someone else."},
	ErrExpired:     {Status: http.StatusGone, Code: "token_expired", Detail: "The token has expired."},
	ErrUsed:        {Status: http.StatusConflict, Code: "token_used", Detail: "The token has already been used."},
}

// Middleware is net/http middleware that redeems a token, from a header or a
// form field, for each POST, PUT, PATCH and DELETE. A status of 400 or more
// leaves the token usable. Refusals are RFC 9457 problem documents. It panics if
// Config.Caller is not set.
func (i *Issuer) Middleware(next http.Handler) http.Handler {
	if i.config.Caller == nil {
		panic("token: Middleware needs Config.Caller")
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if web.Unsafe(r.Method) {
			i.serve(w, r, next)
		} else {
			next.ServeHTTP(w, r)
		}
	})
}

// run runs next, and returns an error unless it succeeded.
func run(next http.Handler, w http.ResponseWriter, r *http.Request) error {
	answered := false
	result := httpsnoop.CaptureMetrics(next, httpsnoop.Wrap(w, httpsnoop.Hooks{
		WriteHeader: func(write httpsnoop.WriteHeaderFunc) httpsnoop.WriteHeaderFunc {
			return func(status int) {
				answered = answered || status >= http.StatusOK
				write(status)
			}
		},
	}), r)
	switch {
	case result.Code >= http.StatusBadRequest:
		return errFailed
	case !answered && result.Written == 0 && r.Context().Err() != nil:
		return web.ErrGaveUp
	}
	return nil
}

func (i *Issuer) serve(w http.ResponseWriter, original *http.Request, next http.Handler) {
	caller := i.config.Caller(original)
	if caller == "" {
		web.NoCaller.Write(w)
		return
	}
	ctx, cancel := web.Detach(original)
	defer cancel()
	r := original.WithContext(ctx)
	defer func() { web.RemoveUploads(r, original) }()

	token := r.Header.Get(i.config.Header)
	if token == "" {
		token = r.PostFormValue(i.config.Field)
	}
	if token == "" {
		web.Problem{Status: http.StatusBadRequest, Code: "token_missing", Detail: "This request needs a one-time token."}.Write(w)
		return
	}

	err := i.Redeem(ctx, caller, token, func(ctx context.Context) error {
		r = r.WithContext(ctx)
		return run(next, w, r)
	})
	if err == nil || errors.Is(err, errFailed) {
		return
	}
	for reason, refusal := range refusals {
		if errors.Is(err, reason) {
			refusal.Write(w)
			return
		}
	}
	web.ProblemOf(err).Write(w)
}
