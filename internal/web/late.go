package web

import (
	"context"
	"errors"
	"net/http"
	"sync"
	"time"
)

const (
	// maxLate is the longest that a key stays claimed for a request that goes on
	// after its handler has returned.
	maxLate = 30 * time.Second
	// grace is the wait after the request's context has ended. A client that goes,
	// or a timeout middleware, ends it before the error has been rendered.
	grace = time.Second
)

// ErrNotKept releases the key of a request whose status counts as a failure.
var ErrNotKept = errors.New("the response's status is a failure")

// Late follows a request whose handler returned without answering. That is a
// success, unless something outside the middleware goes on to render an error.
type Late struct {
	// Keep says whether a status is a success.
	Keep func(status int) bool
	// MaxBody is how much of a body is wanted.
	MaxBody int
	// Result returns what to store for a success.
	Result func(Answer) []byte
	// Forget deletes that result, when an error comes after all.
	Forget func()

	request     context.Context
	header      http.Header     // of the middleware's writer
	onlyBeneath bool            // a status on the middleware's writer is only a proposal
	before      http.Header     // that header, as the handler left it
	decided     chan struct{}   // closed by a status that is not kept, or that no body follows
	ended       <-chan struct{} // closed once the store has been told; nil if nobody waited

	mu      sync.Mutex
	answer  Answer
	source  source // of answer
	settled bool
}

// source is a place where a response is watched. One response may pass both.
type source int

const (
	ownWriter source = iota
	beneathHost
)

// Follow starts to watch a request. The middleware's own writer must from now on
// report to [Late.Head] and [Late.Body].
func (l *Late) Follow(host Host, w http.ResponseWriter, r *http.Request) Outcome {
	l.request = r.Context()
	l.header = w.Header()
	l.before = l.header.Clone()
	l.decided = make(chan struct{})
	switch {
	case host.gin != nil && host.gin.Written():
		unseen := host.gin.Size() > 0
		l.answer = Answer{Status: host.gin.Status(), Header: l.header.Clone(), Partial: unseen, Unseen: unseen}
		result, err := l.settle()
		return Outcome{Result: result, Err: err}
	case host.gin != nil:
		l.onlyBeneath = wrapBeneath(host.gin, l.tapBeneath)
		l.answer.Unknown = !l.onlyBeneath
	case host.echo != nil:
		wrapBeneath(host.echo, l.tapBeneath)
		l.answer.Unknown = underEchoTimeout()
	}
	return Outcome{Late: l}
}

func (l *Late) tapBeneath(w http.ResponseWriter) http.ResponseWriter {
	return Tap(w, func(status int) { l.head(beneathHost, status) }, func(p []byte) { l.body(beneathHost, p) })
}

// Head takes the status of a late response. It returns once a failure's key is
// free, so that a client which sees the failure can retry.
func (l *Late) Head(status int) {
	if !l.onlyBeneath {
		l.head(ownWriter, status)
	}
}

// Body takes a piece of a late response.
func (l *Late) Body(p []byte) { l.body(ownWriter, p) }

func (l *Late) head(from source, status int) {
	l.mu.Lock()
	first, settled := l.answer.Status == 0, l.settled
	if first {
		l.answer = Answer{Status: status, Header: l.header.Clone()}
		l.source = from
	}
	l.mu.Unlock()

	switch {
	case !first:
	case settled && (status >= http.StatusBadRequest || !l.Keep(status)):
		if l.ended != nil {
			<-l.ended
		}
		l.Forget()
	case !settled && (status == http.StatusNoContent || !l.Keep(status)):
		close(l.decided)
		<-l.ended
	}
}

func (l *Late) body(from source, p []byte) {
	l.mu.Lock()
	defer l.mu.Unlock()
	a := &l.answer
	if a.Status == 0 || from != l.source || l.settled {
		return
	}
	a.Partial = a.Partial || len(a.Body)+len(p) > l.MaxBody
	if !a.Partial {
		a.Body = append(a.Body, p...)
	}
}

// await returns when the answer is decided, or the request is over.
func (l *Late) await() {
	if l.request.Value(http.ServerContextKey) != nil { // Only a server ends the context.
		select {
		case <-l.decided:
		case <-l.request.Done():
		case <-time.After(maxLate):
		}
	}
	select {
	case <-l.decided:
	case <-time.After(grace):
	}
}

// settle judges the request by what has been seen so far.
func (l *Late) settle() ([]byte, error) {
	l.mu.Lock()
	l.settled = true
	answer := l.answer
	l.mu.Unlock()

	if !l.Keep(max(answer.Status, http.StatusOK)) {
		return nil, ErrNotKept
	}
	answer.decompress(l.before, l.MaxBody)
	return l.Result(answer), nil
}
