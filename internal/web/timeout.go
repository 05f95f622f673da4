package web

import (
	"net/http"
	"reflect"
	"runtime"
	"slices"
)

// TimeoutCure says what is wrong with an http.TimeoutHandler inside a middleware.
const TimeoutCure = "http.TimeoutHandler is inside this middleware, and returns while the handler is still running; " +
	"put it outside, as in http.TimeoutHandler(middleware(handler), limit, text)"

var timeoutHandler = reflect.TypeOf(http.TimeoutHandler(nil, 0, ""))

// RefuseTimeoutHandler panics, in the name of a package, if next is an http.TimeoutHandler.
func RefuseTimeoutHandler(pkg string, next http.Handler) {
	if reflect.TypeOf(next) == timeoutHandler {
		panic(pkg + ": " + TimeoutCure)
	}
}

// TimeoutWatch notices the answer with which an http.TimeoutHandler abandons a
// handler. That finds one behind a mux or other middleware.
//
// A handler's own 503 takes the same way, but its body, even an empty one, is given to
// Write. That of a timeout is given to WriteString, and under Gin does not come here at all.
type TimeoutWatch struct{ fired, hasBody bool }

// Head must be called from within WriteHeader.
func (t *TimeoutWatch) Head(status int) {
	if !t.hasBody {
		t.fired = status == http.StatusServiceUnavailable && slices.Contains(callers(), timeoutServe)
	}
}

// Body must be called from within Write.
func (t *TimeoutWatch) Body(status int) {
	if status == http.StatusServiceUnavailable && !t.hasBody {
		stack := callers()
		at := slices.Index(stack, timeoutServe)
		t.fired = at > 0 && stack[at-1] == "io.WriteString"
	}
	t.hasBody = true
}

// Fired reports whether the handler was abandoned.
func (t *TimeoutWatch) Fired() bool { return t.fired }

const timeoutServe = "net/http.(*timeoutHandler).ServeHTTP"

// underEchoTimeout reports whether its caller was called by Echo 4's Timeout, which
// has an error rendered on a writer that is out of reach.
func underEchoTimeout() bool {
	return slices.Contains(callers(), "github.com/labstack/echo/v4/middleware.echoHandlerFuncWrapper.ServeHTTP")
}

// callers returns the names of the functions on the stack, innermost first.
func callers() (names []string) {
	counters := make([]uintptr, 256)
	frames := runtime.CallersFrames(counters[:runtime.Callers(0, counters)])
	for more := true; more; {
		var frame runtime.Frame
		frame, more = frames.Next()
		names = append(names, frame.Function)
	}
	return names
}
