package web

import (
	"errors"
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
	for ; w != nil; w = unwrap(w) {
		switch writer := w.(type) {
		case echoWriter:
			host.echo = writer
		case GinWriter:
			return Host{gin: writer}
		}
	}
	return host
}

// unwrap returns the writer that w wraps, or nil. Many wrappers have no Unwrap, and only embed it.
func unwrap(w http.ResponseWriter) http.ResponseWriter {
	if wrapper, ok := w.(interface{ Unwrap() http.ResponseWriter }); ok {
		return wrapper.Unwrap()
	}
	_, inner := writerField(w)
	return inner
}

// writerField returns the exported field in which w keeps another writer, and that
// writer. It is nil if there is none.
func writerField(w http.ResponseWriter) (reflect.Value, http.ResponseWriter) {
	outer := reflect.Indirect(reflect.ValueOf(w))
	if outer.Kind() != reflect.Struct {
		return reflect.Value{}, nil
	}
	for _, name := range [...]string{"ResponseWriter", "Writer"} { // The second is Echo 4's.
		described, found := outer.Type().FieldByName(name)
		if !found {
			continue
		}
		if field, err := outer.FieldByIndexErr(described.Index); err == nil && field.CanInterface() {
			inner, _ := field.Interface().(http.ResponseWriter)
			return field, inner
		}
	}
	return reflect.Value{}, nil
}

// Gin returns Gin's writer, or nil under another host.
func (h Host) Gin() GinWriter { return h.gin }

// AnswersLate reports whether the host may render a handler's error after the
// middleware has returned.
func (h Host) AnswersLate() bool { return h.echo != nil || h.gin != nil }

// Answered reports whether the host is known to have been given an answer, which
// need not have passed the middleware.
func (h Host) Answered() bool {
	return h.gin != nil && (h.gin.Written() || h.gin.Status() != http.StatusOK)
}

// Fail answers with the problem for err. If the handler gave up under Gin, its error may
// still be rendered, and would follow a body of ours. So only a status is proposed.
func (h Host) Fail(w http.ResponseWriter, err error) {
	if problem := ProblemOf(err); h.gin != nil && errors.Is(err, ErrGaveUp) {
		problem.writeHeader(w)
	} else {
		problem.Write(w)
	}
}

// wrapBeneath replaces the writer that a host's own writes to, until the request
// ends, and reports whether it could.
//
// Gin's adapters, and Echo 5's Gzip, take our writer away again before an error is
// rendered, so nothing else can tell a failure from a silent success. Each host
// keeps net/http's writer in an exported field, and the writers of Gin's
// middleware embed Gin's.
func wrapBeneath(w http.ResponseWriter, wrap func(http.ResponseWriter) http.ResponseWriter) bool {
	field, inner := writerField(w)
	if _, isGins := inner.(GinWriter); isGins {
		return wrapBeneath(inner, wrap)
	}
	if inner == nil || !field.CanSet() || field.Type() != reflect.TypeFor[http.ResponseWriter]() {
		return false
	}
	field.Set(reflect.ValueOf(wrap(inner)))
	return true
}
