// Package web is what deduphttp and token share: RFC 9457 problem documents, and
// the rules for telling whether a handler has succeeded.
package web

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"

	"github.com/watermilldedup/watermill-dedup/dedup"
)

// Problem is a refusal. Code names it for programs, and Detail for people.
type Problem struct {
	Status int    `json:"status"`
	Code   string `json:"code"`
	Detail string `json:"detail"`
	// Retry adds a Retry-After header.
	Retry bool `json:"-"`
}

// NoCaller refuses a request that belongs to nobody.
var NoCaller = Problem{Status: http.StatusForbidden, Code: "caller_unknown", Detail: "The request does not identify its caller."}

// ProblemOf returns the problem for an error of a Guard's. It never quotes the error,
// which may name servers.
func ProblemOf(err error) Problem {
	switch {
	case errors.Is(err, ErrGaveUp):
		return Problem{http.StatusServiceUnavailable, "interrupted", "The request was not finished. Send it again unchanged.", true}
	case errors.Is(err, dedup.ErrBusy) && errors.Is(err, context.DeadlineExceeded):
		// The server's own timeout cut the wait short, and clients would give up at a 409.
		return Problem{http.StatusServiceUnavailable, "in_progress", "The first request is still being processed.", true}
	case errors.Is(err, dedup.ErrBusy):
		return Problem{http.StatusConflict, "in_progress", "The first request is still being processed.", true}
	case errors.Is(err, dedup.ErrConflict):
		return Problem{http.StatusUnprocessableEntity, "key_reused", "The idempotency key was already used for a different request.", false}
	case errors.Is(err, dedup.ErrUnavailable), errors.Is(err, dedup.ErrClosed):
		return Problem{http.StatusServiceUnavailable, "store_unavailable", "The request was not processed. Send it again unchanged.", true}
	}
	return Problem{http.StatusInternalServerError, "internal", "The request could not be processed.", false}
}

// Write sends p.
func (p Problem) Write(w http.ResponseWriter) {
	w.Header().Set("Content-Type", "application/problem+json")
	p.writeHeader(w)
	_ = json.NewEncoder(w).Encode(struct {
		Type  string `json:"type"`
		Title string `json:"title"`
		Problem
	}{"about:blank", http.StatusText(p.Status), p})
}

func (p Problem) writeHeader(w http.ResponseWriter) {
	w.Header().Set("Cache-Control", "no-store")
	if p.Retry {
		w.Header().Set("Retry-After", "1")
	}
	w.WriteHeader(p.Status)
}

// Unsafe reports whether a request with method may change something.
func Unsafe(method string) bool {
	return method == http.MethodPost || method == http.MethodPut || method == http.MethodPatch || method == http.MethodDelete
}

// RemoveUploads deletes the files of a form that was parsed on a copy of a
// request. net/http does so only for the original.
func RemoveUploads(copied, original *http.Request) {
	if form := copied.MultipartForm; form != nil && form != original.MultipartForm {
		_ = form.RemoveAll()
	}
}
