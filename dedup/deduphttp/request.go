package deduphttp

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/problem"
	"github.com/watermilldedup/watermill-dedup/internal/record"
	"github.com/watermilldedup/watermill-dedup/internal/stableid"
)

const (
	keyHeader    = "Idempotency-Key"
	oldKeyHeader = "X-Idempotency-Key"
	maxKey       = 255
	// maxPresize is how far a Content-Length is trusted before its bytes arrive.
	maxPresize = 64 << 10
)

// exchange is a request that has been read and named, and its response so far.
type exchange struct {
	config   *Config
	w        http.ResponseWriter
	r        *http.Request
	body     []byte
	call     dedup.Call
	recorder *recorder
}

func (c *Config) read(w http.ResponseWriter, r *http.Request) (*exchange, *problem.Problem) {
	key, refusal := keyOf(r.Header)
	if refusal != nil {
		return nil, refusal
	}
	caller := c.Caller(r)
	if caller == "" {
		return nil, &problem.NoCaller
	}

	// The fingerprint is the query and then the body, in one buffer.
	content := record.AppendField(make([]byte, 0, len(r.URL.RawQuery)+int(min(max(r.ContentLength, 0), maxPresize))+bytes.MinRead+8), r.URL.RawQuery)
	buffer, err := bytes.NewBuffer(content), error(nil)
	if r.Body != nil && r.ContentLength <= c.MaxBody {
		_, err = buffer.ReadFrom(http.MaxBytesReader(w, r.Body, c.MaxBody))
	}
	if r.ContentLength > c.MaxBody || err != nil && errors.As(err, new(*http.MaxBytesError)) {
		return nil, &problem.Problem{Status: http.StatusRequestEntityTooLarge, Code: "body_too_large", Detail: fmt.Sprintf("The body may have at most %d bytes.", c.MaxBody)}
	} else if err != nil {
		return nil, &problem.Problem{Status: http.StatusBadRequest, Code: "body_unreadable", Detail: "The body was cut short."}
	}

	return &exchange{config: c, w: w, r: r, body: buffer.Bytes()[len(content):], call: dedup.Call{
		Scope: c.Scope, Key: RecordKey(caller, r.Method, pathOf(r), key), Fingerprint: buffer.Bytes(),
		Lease: c.Lease, Retention: c.Retention, Wait: cmp.Or(c.Wait, dedup.NoWait),
	}}, nil
}

// RecordKey returns the key under which a request is recorded, for
// [dedup.Guard.Inspect] and [dedup.Guard.Forget].
func RecordKey(caller, method, path, idempotencyKey string) string {
	return idempotencyKey + ":" + stableid.UUID(caller, method, path)
}

// pathOf returns the path that the client sent, which http.StripPrefix leaves alone.
func pathOf(r *http.Request) string {
	if path, _, _ := strings.Cut(r.RequestURI, "?"); strings.HasPrefix(path, "/") {
		return path
	}
	return r.URL.EscapedPath()
}

func keyOf(header http.Header) (key string, refusal *problem.Problem) {
	invalid := func(detail string) (string, *problem.Problem) {
		return "", &problem.Problem{Status: http.StatusBadRequest, Code: "key_invalid", Detail: "The Idempotency-Key " + detail}
	}
	for _, name := range [...]string{keyHeader, oldKeyHeader} {
		for _, value := range header[name] {
			next, ok := unquote(strings.Trim(value, " \t"))
			switch {
			case !ok:
				return invalid("is not a valid quoted string.")
			case next == "" || len(next) > maxKey:
				return invalid("must have between 1 and " + strconv.Itoa(maxKey) + " bytes.")
			case key != "" && next != key:
				return invalid("was sent twice, with different values.")
			}
			key = next
		}
	}
	if key == "" {
		return "", &problem.Problem{Status: http.StatusBadRequest, Code: "key_missing", Detail: "This request needs an Idempotency-Key header."}
	}
	return key, nil
}

// unquote reads a structured-field string (RFC 8941), whose parameters mean
// nothing here, or returns a bare value as it is.
func unquote(value string) (string, bool) {
	if !strings.HasPrefix(value, `"`) {
		return value, true
	}
	var text []byte
	for i := 1; i < len(value); i++ {
		switch value[i] {
		case '"':
			return string(text), i+1 == len(value) || value[i+1] == ';'
		case '\\':
			if i++; i == len(value) || value[i] != '"' && value[i] != '\\' {
				return "", false
			}
		}
		text = append(text, value[i])
	}
	return "", false
}

// begin returns what a handler is called with. Each call starts afresh. If live
// is set, the handler may send before it has finished.
func (x *exchange) begin(ctx context.Context, live bool) (http.ResponseWriter, *http.Request) {
	r := x.r.WithContext(ctx)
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
	x.recorder = newRecorder(x.w, x.config.MaxResponse, live)
	return x.recorder, r
}

// result returns the response to store, or errNotKept.
func (x *exchange) result() ([]byte, error) {
	response := x.recorder.recorded()
	if !x.config.Keep(response.status) {
		return nil, errNotKept
	}
	return response.encode(), nil
}

func acceptsGzip(r *http.Request) (accepted bool) {
	for _, line := range r.Header["Accept-Encoding"] {
		for item := range strings.SplitSeq(strings.ToLower(line), ",") {
			name, weight, weighted := strings.Cut(strings.ReplaceAll(item, " ", ""), ";q=")
			wanted := !weighted || strings.Trim(weight, "0.") != ""
			if name == "gzip" {
				return wanted
			}
			accepted = accepted || name == "*" && wanted
		}
	}
	return accepted
}
