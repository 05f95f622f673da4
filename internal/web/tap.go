package web

import (
	"io"
	"net/http"

	"github.com/felixge/httpsnoop"
)

// Tap returns w, with all its abilities, and reports a response before w gets it.
// Like WriteHeader, head may be called again, and then only the first call counts.
func Tap(w http.ResponseWriter, head func(status int), body func([]byte)) http.ResponseWriter {
	write := writerFunc(func(p []byte) (int, error) {
		head(http.StatusOK)
		body(p)
		return w.Write(p)
	})
	return httpsnoop.Wrap(w, httpsnoop.Hooks{
		WriteHeader: func(next httpsnoop.WriteHeaderFunc) httpsnoop.WriteHeaderFunc {
			return func(status int) {
				if status >= http.StatusOK {
					head(status)
				}
				next(status)
			}
		},
		Write: func(httpsnoop.WriteFunc) httpsnoop.WriteFunc { return write.Write },
		ReadFrom: func(httpsnoop.ReadFromFunc) httpsnoop.ReadFromFunc {
			return func(source io.Reader) (int64, error) { return io.Copy(write, source) }
		},
		Flush: func(next httpsnoop.FlushFunc) httpsnoop.FlushFunc {
			return func() {
				head(http.StatusOK)
				next()
			}
		},
	})
}

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(p []byte) (int, error) { return f(p) }

// Mutable returns w, with all its abilities, and drops what is written while *muted is set.
func Mutable(w http.ResponseWriter, muted *bool) http.ResponseWriter {
	return httpsnoop.Wrap(w, httpsnoop.Hooks{
		WriteHeader: func(next httpsnoop.WriteHeaderFunc) httpsnoop.WriteHeaderFunc {
			return func(status int) {
				if !*muted {
					next(status)
				}
			}
		},
		Write: func(next httpsnoop.WriteFunc) httpsnoop.WriteFunc {
			return func(p []byte) (int, error) {
				if *muted {
					return len(p), nil
				}
				return next(p)
			}
		},
	})
}
