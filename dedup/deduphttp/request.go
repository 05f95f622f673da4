package deduphttp

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/record"
	"github.com/watermilldedup/watermill-dedup/internal/stableid"
	"github.com/watermilldedup/watermill-dedup/internal/web"
)

const (
	keyHeader    = "Idempotency-Key"
	oldKeyHeader = "X-Idempotency-Key"
	maxKey       = 255
	// maxPresize is how far a Content-Length is trusted before its bytes arrive.
	maxPresize = 64 << 10
)

var errBodyRead = errors.New("outer middleware has read the body; put the body back")

func (c *Config) read(w http.ResponseWriter, r *http.Request) (*exchange, *web.Problem) {
	key, refusal := keyOf(r.Header)
	if refusal != nil {
		return nil, refusal
	}
	caller := c.Caller(r)
	if caller == "" {
		return nil, &web.NoCaller
	}

	// The fingerprint is the query and then the body, in one buffer.
	content := record.AppendField(make([]byte, 0, len(r.URL.RawQuery)+int(min(max(r.ContentLength, 0), maxPresize))+bytes.MinRead+8), r.URL.RawQuery)
	buffer, err := bytes.NewBuffer(content), error(nil)
	if r.Body != nil && r.ContentLength <= int64(c.MaxBody) {
		_, err = buffer.ReadFrom(http.MaxBytesReader(w, r.Body, int64(c.MaxBody)))
	}
	if r.ContentLength > int64(c.MaxBody) || err != nil && errors.As(err, new(*http.MaxBytesError)) {
		return nil, &web.Problem{Status: http.StatusRequestEntityTooLarge, Code: "body_too_large", Detail: fmt.Sprintf("The body may have at most %d bytes.", c.MaxBody)}
	} else if err != nil {
		return nil, &web.Problem{Status: http.StatusBadRequest, Code: "body_unreadable", Detail: "The body was cut short."}
	}

	body := buffer.Bytes()[len(content):buffer.Len():buffer.Len()]
	upload, err := uploadOf(r, body)
	if len(body) == 0 && r.ContentLength != 0 && !appendForm(buffer, r) && r.ContentLength > 0 {
		err = errBodyRead
	}
	if err != nil {
		c.Logger.ErrorContext(r.Context(), "deduphttp: the body cannot be fingerprinted", "scope", c.Scope, "error", err)
		return nil, new(web.ProblemOf(nil))
	}

	return &exchange{config: c, w: w, r: r, body: body, upload: upload, call: dedup.Call{
		Scope: c.Scope, Key: RecordKey(caller, r.Method, pathOf(r), key), Fingerprint: buffer.Bytes(),
		Lease: c.Lease, Retention: c.Retention,
	}}, nil
}

// appendForm stands in for a body that outer middleware has parsed as a form, and
// reports whether there was one. Of a file, only the name and size count here;
// the upload's digest has its content.
func appendForm(content *bytes.Buffer, r *http.Request) bool {
	content.WriteString(r.PostForm.Encode())
	if r.MultipartForm == nil {
		return len(r.PostForm) > 0
	}
	for _, name := range slices.Sorted(maps.Keys(r.MultipartForm.File)) {
		for _, file := range r.MultipartForm.File[name] {
			fmt.Fprintf(content, "%q%q%d", name, file.Filename, file.Size)
		}
	}
	return true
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

func keyOf(header http.Header) (key string, refusal *web.Problem) {
	invalid := func(detail string) (string, *web.Problem) {
		return "", &web.Problem{Status: http.StatusBadRequest, Code: "key_invalid", Detail: "The Idempotency-Key " + detail}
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
		return "", &web.Problem{Status: http.StatusBadRequest, Code: "key_missing", Detail: "This request needs an Idempotency-Key header."}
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
			i++
			if i == len(value) || value[i] != '"' && value[i] != '\\' {
				return "", false
			}
		}
		text = append(text, value[i])
	}
	return "", false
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
