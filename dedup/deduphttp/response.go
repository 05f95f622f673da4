package deduphttp

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"strings"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/record"
	"github.com/watermilldedup/watermill-dedup/internal/web"
)

const responseVersion = 1

// uploadPrefix starts the name of the header that holds an upload's digest. It has
// no values, so a release that does not know it sends nothing for it.
const uploadPrefix = "Dedup-Upload-1-"

// private headers are about one client or one connection, and are never stored.
var private = map[string]bool{
	"Set-Cookie": true, "Set-Cookie2": true, "Authentication-Info": true,
	"Connection": true, "Keep-Alive": true, "Proxy-Authenticate": true, "Proxy-Authentication-Info": true,
	"Proxy-Authorization": true, "Proxy-Connection": true, "Te": true, "Trailer": true, "Transfer-Encoding": true, "Upgrade": true,
}

var errUnreadable = fmt.Errorf("%w: it is not an HTTP response of this release", dedup.ErrCorrupt)

// response is a stored response. Its format is described in docs/formats.md.
type response struct {
	status  int
	dropped bool // its body could not be kept
	header  http.Header
	body    []byte
	upload  string // the digest of a multipart request
}

// withoutBody returns what is stored of a response whose body cannot be.
func withoutBody(status int, header http.Header) response {
	return response{status: status, dropped: true, header: http.Header{"Location": header["Location"]}}
}

func (r response) encode() []byte {
	names := make([]string, 0, 8)
	for name := range r.header {
		if !private[http.CanonicalHeaderKey(name)] && !listed(r.header["Connection"], name) && !strings.HasPrefix(name, http.TrailerPrefix) {
			names = append(names, name)
		}
	}
	if r.upload != "" {
		names = append(names, uploadPrefix+r.upload)
	}
	slices.Sort(names)

	data := append(make([]byte, 0, 64*(1+len(names))+len(r.body)), responseVersion, 0)
	if r.dropped {
		data[1] = 1
	}
	data = appendHeader(record.AppendNumber(data, r.status), r.header, names)
	return append(data, r.body...)
}

func appendHeader(data []byte, header http.Header, names []string) []byte {
	data = record.AppendNumber(data, len(names))
	for _, name := range names {
		data = record.AppendNumber(record.AppendField(data, name), len(header[name]))
		for _, value := range header[name] {
			data = record.AppendField(data, value)
		}
	}
	return data
}

func decodeResponse(data []byte) (response, error) {
	in := record.Reader{Rest: data}
	version := in.Number(responseVersion)
	r := response{dropped: in.Number(1) == 1, status: in.Number(999), header: http.Header{}}
	for n := in.Count(); n > 0 && in.Err == nil; n-- {
		name, values := string(in.Field()), []string(nil)
		for n := in.Count(); n > 0 && in.Err == nil; n-- {
			values = append(values, string(in.Field()))
		}
		if digest, found := strings.CutPrefix(name, uploadPrefix); found && values == nil {
			r.upload = digest
		} else {
			r.header[name] = values
		}
	}
	r.body = in.Rest
	if in.Err != nil || version != responseVersion || r.status < 100 {
		return response{}, errUnreadable
	}
	return r, nil
}

// notStored answers the retry of a request whose body was dropped.
func notStored(status int) web.Problem {
	if status == http.StatusServiceUnavailable {
		return web.Problem{Status: http.StatusGone, Code: "outcome_unknown",
			Detail: "The outcome of the request is not known. It may have taken effect, so it was not run again."}
	}
	return web.Problem{Status: http.StatusGone, Code: "response_not_stored", Detail: fmt.Sprintf(
		"The request was already processed, with status %d, and was not run again. Its response could not be stored.", status)}
}

// replay sends a stored response. After an error, nothing has been sent.
func replay(w http.ResponseWriter, request *http.Request, data []byte) error {
	r, err := decodeResponse(data)
	if err != nil {
		return err
	}
	var unzipped io.Reader
	if strings.EqualFold(r.header.Get("Content-Encoding"), "gzip") && len(r.body) > 0 && !acceptsGzip(request) {
		unzipped, err = gzip.NewReader(bytes.NewReader(r.body))
		if err != nil {
			return errUnreadable
		}
		for _, name := range [...]string{"Content-Encoding", "Content-Length", "Etag"} {
			delete(r.header, name)
		}
	}
	maps.Copy(w.Header(), r.header)
	if r.dropped {
		notStored(r.status).Write(w)
		return nil
	}
	w.Header()["Idempotent-Replayed"] = []string{"true"}
	w.WriteHeader(r.status)
	if unzipped != nil {
		_, _ = io.Copy(w, unzipped)
	} else if len(r.body) > 0 {
		_, _ = w.Write(r.body)
	}
	return nil
}
