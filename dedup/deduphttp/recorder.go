package deduphttp

import (
	"bufio"
	"maps"
	"net"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/watermilldedup/watermill-dedup/internal/web"
)

// recorder is the handler's ResponseWriter. It holds the response back until
// its record is stored, so that a client with a whole answer can retry at once
// and get the replay. A flush, or a body too large to store, sends early, but
// never the byte that would complete the response.
//
// It hides write errors: a client that has gone must not cut the record short.
type recorder struct {
	ctx   web.HandlerContext // of the run that is recorded
	w     http.ResponseWriter
	limit int
	live  bool // it may send before the handler has finished
	// gin is set if w is Gin's, or wraps it. Adapters send only some of a handler's calls
	// here and the rest to Gin, so its status and headers are shared, and writes are sent early.
	gin web.GinWriter
	// after takes over when the middleware has returned, as Echo goes on using the
	// writer that it was given.
	after http.ResponseWriter

	outer  http.Header // as outer middleware left it
	header http.Header // the handler's
	own    http.Header // what the handler had changed when it set the status
	status int
	body   []byte // everything written; once dropped, only what is unsent
	sent   int    // bytes of body
	length int64  // bytes written in all

	proposed bool // Gin has been given a status
	timeout  web.TimeoutWatch

	started, dropped, hijacked bool
}

func newRecorder(w http.ResponseWriter, gin web.GinWriter, limit int, live bool) *recorder {
	r := &recorder{w: w, gin: gin, limit: limit, live: live, outer: w.Header(), header: w.Header().Clone()}
	if r.header == nil {
		r.header = http.Header{}
	}
	if gin != nil {
		r.outer, r.header = r.header, r.outer
	}
	return r
}

func (r *recorder) Header() http.Header { return r.header }

// Unwrap serves http.ResponseController's deadlines.
func (r *recorder) Unwrap() http.ResponseWriter { return r.w }

func (r *recorder) WriteHeader(status int) {
	switch {
	case r.after != nil:
		r.after.WriteHeader(status)
	case r.gin != nil && r.status == 0:
		r.propose(status)
	case r.gin != nil:
	case status < 100 || status > 999:
		panic("invalid WriteHeader code " + strconv.Itoa(status)) // as net/http does
	case r.status != 0:
	case status >= http.StatusOK || status == http.StatusSwitchingProtocols:
		r.timeout.Head(status)
		r.status, r.own = status, changes(r.outer, r.header)
	case r.live:
		outer := r.w.Header().Clone()
		maps.Copy(r.w.Header(), r.header)
		r.w.WriteHeader(status)
		clear(r.w.Header())
		maps.Copy(r.w.Header(), outer)
	}
}

// propose gives Gin a status, which can be replaced until the body starts.
func (r *recorder) propose(status int) {
	r.timeout.Head(status)
	r.w.WriteHeader(status)
	if !r.proposed {
		r.gin.WriteHeader(status) // A writer in between may hold it back until the body.
	}
	r.proposed = r.proposed || status > 0
}

// commit settles the status and the headers, unless the handler has.
func (r *recorder) commit() {
	if r.status != 0 {
		return
	}
	r.status, r.own = http.StatusOK, changes(r.outer, r.header)
	if r.gin != nil {
		r.status = r.gin.Status()
	}
}

// silent reports whether the handler has left the answer open. A status that was
// only proposed can still be replaced.
func (r *recorder) silent() bool { return r.status == 0 && !r.hijacked }

// bypassed reports whether Gin has been given a body that the recorder has not.
func (r *recorder) bypassed() bool {
	if r.gin == nil || r.dropped || r.hijacked {
		return false
	}
	// Gin counts bytes after its own middleware has compressed them.
	countable := r.sent == 0 || r.header.Get("Content-Encoding") == ""
	return countable && r.gin.Size() > r.sent
}

// changes returns the headers that differ from those of outer middleware, which
// sets its own afresh for each request. A deleted one has no values.
func changes(outer, now http.Header) http.Header {
	own := make(http.Header, len(now))
	for name, values := range now {
		if before, had := outer[name]; !had || !slices.Equal(before, values) {
			own[name] = slices.Clone(values)
		}
	}
	for name := range outer {
		if _, kept := now[name]; !kept {
			own[name] = nil
		}
	}
	return own
}

func (r *recorder) Write(p []byte) (int, error) {
	if r.after != nil {
		return r.after.Write(p)
	}
	r.commit()
	r.timeout.Body(r.status)
	if r.bodiless() {
		return 0, http.ErrBodyNotAllowed
	}
	r.body = append(r.body, p...)
	r.length += int64(len(p))
	r.dropped = r.length > int64(r.limit)
	if r.live && r.dropped || r.gin != nil {
		r.sendEarly()
	}
	return len(p), nil
}

func (r *recorder) bodiless() bool {
	return r.status == http.StatusNoContent || r.status == http.StatusNotModified
}

// Flush implements http.Flusher.
func (r *recorder) Flush() {
	if r.after != nil {
		_ = http.NewResponseController(r.after).Flush()
		return
	}
	r.commit()
	if r.live && !r.hijacked && r.sendEarly() {
		_ = http.NewResponseController(r.w).Flush()
	}
}

// sendEarly sends what it can without completing the response.
func (r *recorder) sendEarly() bool {
	declared, err := strconv.ParseInt(r.own.Get("Content-Length"), 10, 64)
	if r.bodiless() || err == nil && declared == 0 {
		return false
	}
	end := len(r.body)
	if err == nil && r.length >= declared {
		end = max(r.sent, end-1-int(r.length-declared))
	}
	r.send(end)
	if r.dropped {
		r.body, r.sent = r.body[:copy(r.body, r.body[r.sent:])], 0
	}
	return true
}

func (r *recorder) send(end int) {
	if !r.started {
		r.started = true
		r.fixContentType()
		maps.Copy(r.w.Header(), r.own)
		r.w.WriteHeader(r.status)
	}
	if end > r.sent {
		_, _ = r.w.Write(r.body[r.sent:end])
		r.sent = end
	}
}

// fixContentType settles now what net/http would guess, so that a replay cannot
// guess otherwise.
func (r *recorder) fixContentType() {
	_, own := r.own["Content-Type"]
	if _, outer := r.outer["Content-Type"]; own || outer {
		return
	}
	r.own["Content-Type"] = nil
	if len(r.body) > 0 && r.own.Get("Content-Encoding") == "" {
		r.own.Set("Content-Type", http.DetectContentType(r.body))
	}
}

// Hijack implements http.Hijacker. The request then counts as a success whose
// response cannot be replayed.
func (r *recorder) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	if !r.live {
		return nil, nil, http.ErrNotSupported
	}
	if r.status != 0 && r.after == nil {
		r.send(len(r.body))
	}
	conn, rw, err := http.NewResponseController(r.w).Hijack()
	r.hijacked = err == nil
	return conn, rw, err
}

// recorded returns the response of a handler that has returned.
func (r *recorder) recorded() response {
	r.commit()
	if r.dropped || r.hijacked {
		return withoutBody(r.status, r.own)
	}
	r.fixContentType()
	return response{status: r.status, header: r.own, body: r.body}
}

// finish sends the rest of the response, and its trailers.
func (r *recorder) finish() {
	if r.after != nil {
		return
	}
	defer r.leave(nil, r.w)
	if r.hijacked {
		return
	}
	r.send(len(r.body))
	for name, values := range r.header {
		if strings.HasPrefix(name, http.TrailerPrefix) {
			_ = http.NewResponseController(r.w).Flush() // undeclared trailers need a chunked body
		} else if !listed(r.own["Trailer"], name) {
			continue
		}
		r.w.Header()[name] = values
	}
}

// leave hands the writer over to after, with these of the handler's headers.
func (r *recorder) leave(own http.Header, after http.ResponseWriter) {
	maps.Copy(r.w.Header(), own)
	r.header, r.after = r.w.Header(), after
}

// discard drops whatever comes later, as the middleware gives an answer of its own.
func (r *recorder) discard() {
	r.header, r.after = http.Header{}, nowhere{}
}

type nowhere struct{}

func (nowhere) Header() http.Header         { return http.Header{} }
func (nowhere) WriteHeader(int)             {}
func (nowhere) Write(p []byte) (int, error) { return len(p), nil }

// listed reports whether name is in a header's comma-separated values.
func listed(values []string, name string) bool {
	for _, value := range values {
		for item := range strings.SplitSeq(value, ",") {
			if strings.EqualFold(strings.TrimSpace(item), name) {
				return true
			}
		}
	}
	return false
}
