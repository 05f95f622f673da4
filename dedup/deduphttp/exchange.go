package deduphttp

import (
	"bytes"
	"context"
	"io"
	"net/http"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/web"
)

// exchange is a request that has been read and named, and its response so far.
type exchange struct {
	config  *Config
	w       http.ResponseWriter
	r       *http.Request
	body    []byte
	upload  string // the digest of a multipart body
	call    dedup.Call
	records records

	// These are unset in a transaction, where nothing is sent before the commit
	// and the handler returns its own error.
	guard *dedup.Guard
	next  http.Handler
	host  web.Host
	place web.Place

	inner    *http.Request // the handler's copy of r
	recorder *recorder
}

// records is a Guard or an inbox.
type records struct {
	do      func(context.Context, dedup.Call, web.Work) (dedup.Result, error)
	inspect inspectFunc // nil for an Inbox that is no inspector
}

type (
	inspectFunc = func(ctx context.Context, scope, key string) (dedup.Status, error)
	inspector   interface {
		Inspect(ctx context.Context, scope, key string) (dedup.Status, error)
	}
)

// Guard runs work unless the request has a record.
func (x *exchange) Guard(ctx context.Context, work web.Work) (dedup.Result, error) {
	if x.upload != "" {
		return x.records.doUpload(ctx, x.call, x.upload, work)
	}
	return x.records.do(ctx, x.call, work)
}

// Serve implements [web.Request].
func (x *exchange) Serve(ctx context.Context) web.Outcome {
	x.place.Leave()
	x.next.ServeHTTP(x.begin(ctx))
	return x.outcome()
}

// begin returns what a handler is called with. Each call starts afresh.
func (x *exchange) begin(ctx context.Context) (http.ResponseWriter, *http.Request) {
	x.removeUploads()
	x.recorder = newRecorder(x.w, x.host.Gin(), x.config.MaxResponse, x.guard != nil)
	x.recorder.ctx.Context = ctx
	r := x.r.WithContext(&x.recorder.ctx)
	x.inner = r
	r.Body = io.NopCloser(bytes.NewReader(x.body))
	// Compression inside is held to gzip, which a replay can undo for a client
	// that turns out not to take it.
	if accepted := r.Header["Accept-Encoding"]; len(accepted) > 1 || len(accepted) == 1 && accepted[0] != "gzip" {
		encoding := "identity"
		if acceptsGzip(r) {
			encoding = "gzip"
		}
		r.Header = r.Header.Clone()
		r.Header.Set("Accept-Encoding", encoding)
	}
	return x.recorder, r
}

// outcome judges a handler that has returned.
func (x *exchange) outcome() web.Outcome {
	switch silent := x.recorder.silent(); {
	case x.recorder.timeout.Fired() && x.guard != nil:
		x.recorder.commit()
		return web.Outcome{Result: x.unknown(web.TimeoutCure)}
	case silent && !x.recorder.proposed && !x.host.Answered() && x.recorder.ctx.Interrupted():
		return web.Outcome{Err: web.ErrGaveUp}
	case silent && x.guard != nil:
		return x.follow()
	}
	response := x.recorder.recorded()
	if !x.config.Keep(response.status) {
		return web.Outcome{Err: web.ErrNotKept}
	}
	if x.recorder.bypassed() {
		x.complain(bypassCure)
		response = withoutBody(response.status, response.header)
	}
	return web.Outcome{Result: x.encode(response)}
}

// unknown returns the record of a request that may have succeeded. Nothing will
// tell, so its key is never given back.
func (x *exchange) unknown(cure string) []byte {
	x.complain(cure)
	return x.encode(withoutBody(http.StatusServiceUnavailable, nil))
}

const bypassCure = "a response did not go through this middleware's writer, so a retry gets 410 in place of a replay; " +
	"use an adapter that gives that writer to the handlers, and render responses inside this middleware"

// follow leaves the answer to whatever is outside the middleware.
func (x *exchange) follow() web.Outcome {
	outer, own := x.recorder.outer.Clone(), changes(x.recorder.outer, x.recorder.header)
	late := &web.Late{
		Keep: x.config.Keep, MaxBody: x.config.MaxResponse,
		Result: func(answer web.Answer) []byte {
			if answer.Unknown {
				return x.unknown(web.UnknownCure)
			}
			stored := response{status: http.StatusOK, header: own}
			if answer.Status != 0 {
				stored = response{status: answer.Status, header: changes(outer, answer.Header), body: answer.Body}
			}
			if answer.Unseen {
				x.complain(bypassCure)
			}
			if answer.Partial {
				stored = withoutBody(stored.status, stored.header)
			}
			return x.encode(stored)
		},
		Forget: func() {
			if _, err := x.guard.Forget(context.WithoutCancel(x.r.Context()), x.call.Scope, x.call.Key, false); err != nil {
				x.complain("a request failed after it was stored as a success; forget its key: " + err.Error())
			}
		},
	}
	x.recorder.leave(own, web.Tap(x.w, late.Head, late.Body))
	return late.Follow(x.host, x.w, x.r)
}

func (x *exchange) encode(r response) []byte {
	r.upload = x.upload
	return r.encode()
}

func (x *exchange) complain(text string) {
	x.config.Logger.ErrorContext(x.r.Context(), "deduphttp: "+text, "scope", x.call.Scope, "key", x.call.Key)
}

// end lets go of the request. A recorder that is still open has seen a panic.
func (x *exchange) end() {
	x.removeUploads()
	switch r := x.recorder; {
	case r == nil || r.after != nil:
	case x.host.AnswersLate() && !r.silent():
		// The host takes the response for begun, and will render no error of its own.
		r.finish()
	default:
		r.leave(nil, x.w)
	}
}

func (x *exchange) removeUploads() {
	if x.inner != nil {
		web.RemoveUploads(x.inner, x.r)
	}
}
