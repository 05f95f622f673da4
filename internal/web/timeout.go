package web

import (
	"net/http"
	"reflect"
	"runtime"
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

// TimedOut reports whether its caller is being given the body with which an
// http.TimeoutHandler abandons a handler. That finds one behind a mux or other
// middleware. A handler's own 503 takes the same way, but not through WriteString.
func TimedOut(status int) bool {
	if status != http.StatusServiceUnavailable {
		return false
	}
	callers := make([]uintptr, 64)
	frames := runtime.CallersFrames(callers[:runtime.Callers(0, callers)])
	for callee := ""; ; {
		frame, more := frames.Next()
		if callee == "io.WriteString" && frame.Function == "net/http.(*timeoutHandler).ServeHTTP" {
			return true
		}
		if !more {
			return false
		}
		callee = frame.Function
	}
}
