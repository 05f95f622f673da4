package deduphttp

import (
	"bufio"
	"maps"
	"net"
	"net/http"
	"slices"
	"strconv"
	"strings"
)

// recorder is the handler's ResponseWriter. It holds the response back until
// its record is stored, so that a client with a whole answer can retry at once
// and get the replay. A flush, or a body too large to store, sends early, but
// never the byte that would complete the response.
//
// It hides write errors: a client that has gone must not cut the record short.
type recorder struct {
	w     http.ResponseWriter
	limit int
	live  bool

	header http.Header // the handler's
	own    http.Header // what the handler had changed when it set the status
	status int
	body   []byte // everything written; once dropped, only what is unsent
	sent   int    // bytes of body
	length int64  // bytes written in all

	started, dropped, hijacked bool
}

func newRecorder(w http.ResponseWriter, limit int, live bool) *recorder {
	r := &recorder{w: w, limit: limit, live: live, header: w.Header().Clone()}
	if r.header == nil {
		r.header = http.Header{}
	}
	return r
}

func (r *recorder) Header() http.Header { return r.header }

// Unwrap serves http.ResponseController's deadlines.
func (r *recorder) Unwrap() http.ResponseWriter { return r.w }

func (r *recorder) WriteHeader(status int) {
	switch {
	case status < 100 || status > 999:
		panic("invalid WriteHeader code " + strconv.Itoa(status)) // as net/http does
	case r.status != 0:
	case status >= http.StatusOK || status == http.StatusSwitchingProtocols:
		r.status, r.own = status, changes(r.w.Header(), r.header)
	case r.live:
		outer := r.w.Header().Clone()
		maps.Copy(r.w.Header(), r.header)
		r.w.WriteHeader(status)
		clear(r.w.Header())
		maps.Copy(r.w.Header(), outer)
	}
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
	r.WriteHeader(http.StatusOK)
	if r.bodiless() {
		return 0, http.ErrBodyNotAllowed
	}
	r.body = append(r.body, p...)
	r.length += int64(len(p))
	if r.length > int64(r.limit) {
		r.dropped = true
		if r.live {
			r.sendEarly()
		}
	}
	return len(p), nil
}

func (r *recorder) bodiless() bool {
	return r.status == http.StatusNoContent || r.status == http.StatusNotModified
}

// Flush implements http.Flusher.
func (r *recorder) Flush() {
	r.WriteHeader(http.StatusOK)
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
	if _, outer := r.w.Header()["Content-Type"]; own || outer {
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
	if r.status != 0 {
		r.send(len(r.body))
	}
	conn, rw, err := http.NewResponseController(r.w).Hijack()
	r.hijacked = err == nil
	return conn, rw, err
}

// recorded returns the response of a handler that has returned.
func (r *recorder) recorded() response {
	r.WriteHeader(http.StatusOK)
	if r.dropped || r.hijacked {
		return response{status: r.status, dropped: true, header: http.Header{"Location": r.own["Location"]}}
	}
	r.fixContentType()
	return response{status: r.status, header: r.own, body: r.body}
}

// finish sends the rest of the response, and its trailers.
func (r *recorder) finish() {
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
