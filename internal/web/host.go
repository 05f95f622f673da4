package web

import (
	"net/http"
	"reflect"
)

// GinWriter is Gin's ResponseWriter. Its WriteHeader only proposes a status, which
// may change, as may the headers, until the first byte of the body.
type GinWriter interface {
	http.ResponseWriter
	Status() int
	Size() int
	Written() bool
	WriteHeaderNow()
}

// echoWriter is Echo's Response, in versions 4 and 5.
type echoWriter interface {
	http.ResponseWriter
	Before(func())
	After(func())
}

// Host is the framework that has called a middleware. It is known by its writer's
// methods, so that no program compiles a framework that it does not use.
type Host struct {
	echo echoWriter // the outermost
	gin  GinWriter
}

// HostOf returns the host that made w, or a writer that w wraps.
func HostOf(w http.ResponseWriter) (host Host) {
	for {
		switch writer := w.(type) {
		case echoWriter:
			host.echo = writer
		case GinWriter:
			return Host{gin: writer}
		}
		wrapper, ok := w.(interface{ Unwrap() http.ResponseWriter })
		if !ok {
			return host
		}
		w = wrapper.Unwrap()
	}
}

// AnswersLate reports whether the host may render a handler's error after the
// middleware has returned.
func (h Host) AnswersLate() bool { return h.echo != nil || h.gin != nil }

// Answered reports whether the host is known to have been given an answer, which
// need not have passed the middleware.
func (h Host) Answered() bool {
	return h.gin != nil && (h.gin.Written() || h.gin.Status() != http.StatusOK)
}

// wrapBeneath replaces the writer that a host's own writes to, until the request
// ends, and reports whether it could.
//
// Gin's adapters, and Echo 5's Gzip, take our writer away again before an error is
// rendered, so nothing else can tell a failure from a silent success. Each host
// keeps net/http's writer in an exported field, and the writers of Gin's
// middleware embed Gin's.
func wrapBeneath(w http.ResponseWriter, wrap func(http.ResponseWriter) http.ResponseWriter) bool {
	outer := reflect.Indirect(reflect.ValueOf(w))
	if outer.Kind() != reflect.Struct {
		return false
	}
	field := outer.FieldByName("ResponseWriter")
	if !field.IsValid() {
		field = outer.FieldByName("Writer") // as Echo 4 names it
	}
	if !field.IsValid() {
		return false
	}
	switch inner := field.Interface().(type) {
	case GinWriter:
		return wrapBeneath(inner, wrap)
	case http.ResponseWriter:
		if field.CanSet() && field.Type() == reflect.TypeFor[http.ResponseWriter]() {
			field.Set(reflect.ValueOf(wrap(inner)))
			return true
		}
	}
	return false
}
