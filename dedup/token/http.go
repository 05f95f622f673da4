package token

import (
	"context"
	"errors"
	"net/http"

	"github.com/felixge/httpsnoop"

	"github.com/watermilldedup/watermill-dedup/internal/problem"
)

var errFailed = errors.New("token: the handler answered with an error")

var refusals = map[error]problem.Problem{
	ErrUnknown:     {Status: http.StatusForbidden, Code: "token_unknown", Detail: "The token is not known."},
	ErrWrongCaller: {Status: http.StatusForbidden, Code: "token_wrong_caller", Detail: "The token was issued to someone else."},
	ErrExpired:     {Status: http.StatusGone, Code: "token_expired", Detail: "The token has expired."},
	ErrUsed:        {Status: http.StatusConflict, Code: "token_used", Detail: "The token has already been used."},
}

// Middleware returns net/http middleware that redeems a token, from a header or
// a form field, for each POST, PUT, PATCH and DELETE. caller says who is asking.
// A status of 400 or more leaves the token usable. Refusals are RFC 9457 problem
// documents.
func (i *Issuer) Middleware(caller func(*http.Request) string) func(http.Handler) http.Handler {
	return func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if problem.Unsafe(r.Method) {
				i.serve(w, r, caller(r), next)
			} else {
				next.ServeHTTP(w, r)
			}
		})
	}
}

func (i *Issuer) serve(w http.ResponseWriter, r *http.Request, caller string, next http.Handler) {
	if caller == "" {
		problem.NoCaller.Write(w)
		return
	}
	token := r.Header.Get(i.config.Header)
	if token == "" {
		token = r.PostFormValue(i.config.Field)
		if form := r.MultipartForm; form != nil {
			defer form.RemoveAll() //nolint:errcheck // net/http does so only for the request that it made
		}
	}
	if token == "" {
		problem.Problem{Status: http.StatusBadRequest, Code: "token_missing", Detail: "This request needs a one-time token."}.Write(w)
		return
	}

	err := i.Redeem(r.Context(), caller, token, func(ctx context.Context) error {
		if httpsnoop.CaptureMetrics(next, w, r.WithContext(ctx)).Code >= http.StatusBadRequest {
			return errFailed
		}
		return nil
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
	problem.Of(err).Write(w)
}
