package deduphttp

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"io"
	"maps"
	"mime"
	"mime/multipart"
	"net/http"
	"net/textproto"
	"slices"
	"strings"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/record"
	"github.com/watermilldedup/watermill-dedup/internal/web"
)

// A client picks a new boundary each time that it encodes a multipart body, so an
// upload is known by a digest of its parts. The digest is stored in the response.
// The record's fingerprint stays that of the bytes, which every release compares.

// uploadOf returns the digest of a multipart request, given what was left of its
// body. It returns "" for any other request, and for a body that is malformed.
func uploadOf(r *http.Request, body []byte) (string, error) {
	const family = "multipart/"
	contentType := r.Header.Get("Content-Type")
	if len(contentType) < len(family) || !strings.EqualFold(contentType[:len(family)], family) {
		return "", nil
	}
	mediaType, params, _ := mime.ParseMediaType(contentType)
	found := parts{hashes: map[partKind][]byte{}, buffer: make([]byte, 4<<10)}
	switch {
	case hasParsedForm(r):
		if err := found.addForm(r.MultipartForm); err != nil {
			return "", err
		}
	case lacksItsStart(r, body, params["boundary"]):
		return "", errBodyRead
	case found.addBody(body, params["boundary"]) != nil:
		return "", nil
	}
	return found.digest(r.URL.RawQuery, mediaType), nil
}

// hasParsedForm reports whether outer middleware has parsed a multipart form, which may
// be empty. Request.MultipartReader leaves an empty form too, but then parsing fails.
func hasParsedForm(r *http.Request) bool {
	return r.MultipartForm != nil && r.ParseMultipartForm(0) == nil
}

// lacksItsStart reports whether outer middleware has taken some of a multipart body.
func lacksItsStart(r *http.Request, body []byte, boundary string) bool {
	switch {
	case r.Header.Get("Content-Encoding") != "":
		return false
	case r.ContentLength >= 0:
		return int64(len(body)) < r.ContentLength
	}
	// With no length to go by, only a body that opens with its first part is whole.
	rest, opens := bytes.CutPrefix(bytes.TrimLeft(body, "\r\n"), []byte("--"+boundary))
	return !opens || bytes.HasPrefix(rest, []byte("--"))
}

// parts has the hashes of an upload's parts. It holds only what a parsed form
// keeps, so that it is the same whether or not outer middleware has parsed one.
type parts struct {
	hashes map[partKind][]byte
	buffer []byte // shared, as a body may have thousands of tiny parts
}

// partKind names the parts whose order counts.
type partKind struct {
	name string
	// isField is set for a form's value, whose headers do not count.
	isField bool
}

func (p parts) addForm(form *multipart.Form) error {
	for name, values := range form.Value {
		for _, value := range values {
			if err := p.add(partKind{name, true}, nil, strings.NewReader(value)); err != nil {
				return err
			}
		}
	}
	for name, files := range form.File {
		for _, file := range files {
			content, err := file.Open()
			if err != nil {
				return err
			}
			if err := errors.Join(p.add(partKind{name, false}, file.Header, content), content.Close()); err != nil {
				return err
			}
		}
	}
	return nil
}

func (p parts) addBody(body []byte, boundary string) error {
	reader := multipart.NewReader(bytes.NewReader(body), boundary)
	for {
		part, err := reader.NextPart()
		if err == io.EOF { // A wrapped EOF means that the body is cut short.
			return nil
		} else if err != nil {
			return err
		}
		kind := partKind{name: part.FormName(), isField: part.FormName() != "" && part.FileName() == ""}
		if err := p.add(kind, part.Header, part); err != nil {
			return err
		}
	}
}

func (p parts) add(kind partKind, header textproto.MIMEHeader, content io.Reader) error {
	if kind.isField {
		header = nil
	}
	hash := sha256.New()
	hash.Write(appendHeader(nil, http.Header(header), slices.Sorted(maps.Keys(header))))
	_, err := io.CopyBuffer(hash, struct{ io.Reader }{content}, p.buffer)
	p.hashes[kind] = hash.Sum(p.hashes[kind])
	return err
}

// digest is described in docs/formats.md, and must never change.
func (p parts) digest(query, mediaType string) string {
	entries := make([][]byte, 0, len(p.hashes))
	for kind, hashes := range p.hashes {
		tag := byte('f')
		if kind.isField {
			tag = 'v'
		}
		entry := append(record.AppendField(nil, kind.name), tag)
		entries = append(entries, record.AppendField(entry, hashes))
	}
	slices.SortFunc(entries, bytes.Compare)
	head := record.AppendField(record.AppendField(nil, query), mediaType)
	sum := sha256.Sum256(append(head, bytes.Join(entries, nil)...))
	return hex.EncodeToString(sum[:16])
}

// errVacant gives back a key that was claimed only to read its record.
var errVacant = errors.New("deduphttp: the first request failed while its retry waited")

// maxTakeovers bounds how often an upload sees its key pass to another retry.
const maxTakeovers = 3

// doUpload is rs.do for an upload with this digest.
func (rs records) doUpload(ctx context.Context, call dedup.Call, digest string, work web.Work) (dedup.Result, error) {
	// Looking first keeps a new boundary from being reported as a conflict.
	taken := false
	if rs.inspect != nil {
		status, err := rs.inspect(ctx, call.Scope, call.Key)
		if err != nil {
			return dedup.Result{}, err
		}
		taken = status.State != dedup.Absent
	}
	anyContent := call
	anyContent.Fingerprint = nil

	for range maxTakeovers {
		differs := false
		if taken {
			result, err := rs.do(ctx, anyContent, func(context.Context) ([]byte, error) { return nil, errVacant })
			differs = err == nil && storedUpload(result.Data) != digest
			if !differs && !errors.Is(err, errVacant) {
				return result, err
			}
		}

		// The fingerprint decides for a record with no digest, and goes into a new one.
		ran := false
		result, err := rs.do(ctx, call, func(ctx context.Context) ([]byte, error) {
			ran = true
			return work(ctx)
		})
		if result.Replayed {
			// A parsed form's fingerprint has only the names and sizes of its files.
			if stored := storedUpload(result.Data); stored != "" && stored != digest {
				return dedup.Result{}, dedup.ErrConflict
			}
		}
		if ran || differs || !errors.Is(err, dedup.ErrConflict) {
			return result, err
		}
		taken = true
	}
	return dedup.Result{}, dedup.ErrBusy
}

func storedUpload(data []byte) string {
	stored, _ := decodeResponse(data) // The replay reports one that is unreadable.
	return stored.upload
}
