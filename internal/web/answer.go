package web

import (
	"bytes"
	"compress/gzip"
	"io"
	"net/http"
)

// Answer is a response that was given after the middleware had returned.
type Answer struct {
	Status int // 0 if there was none
	Header http.Header
	Body   []byte
	// Partial means that Body is not the body, as it was too large or Unseen.
	Partial bool
	// Unseen means that the body took a way that could not be watched, or an
	// encoding that cannot be undone.
	Unseen bool
	// Unknown means that an error may have taken such a way, so nothing tells
	// whether the handler succeeded.
	Unknown bool
}

// UnknownCure says what is wrong with a program whose answer is Unknown.
const UnknownCure = "a handler wrote nothing, and outer middleware hides whether it failed, so its request cannot be retried; " +
	"render errors inside this middleware, or replace Echo's Timeout with its ContextTimeout"

// decompress undoes the work of outer middleware, which will compress a replay again if
// its client wants that. The headers were as in before until that middleware wrote.
func (a *Answer) decompress(before http.Header, maxBody int) {
	if a.Partial || a.Header.Get("Content-Encoding") == "" {
		return
	}
	for _, name := range [...]string{"Content-Encoding", "Content-Length"} {
		delete(a.Header, name)
		if values, had := before[name]; had {
			a.Header[name] = values
		}
	}
	if len(a.Body) == 0 {
		return
	}
	plain, err := gzip.NewReader(bytes.NewReader(a.Body))
	if err == nil {
		a.Body, err = io.ReadAll(io.LimitReader(plain, int64(maxBody)+1))
	}
	a.Unseen = err != nil
	a.Partial = a.Unseen || len(a.Body) > maxBody
}
