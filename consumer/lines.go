package consumer

import (
	"slices"
	"sync"
)

// lines keeps the jobs of each key in the order that they joined, and starts each
// when the one before has left. It is bounded by the windows.
//
// It outlives sessions, so a handler that runs on after its connection was lost
// still holds up its key.
type lines struct {
	start func(*job)

	mu    sync.Mutex
	byKey map[string][]*job // the first has been started
}

// place is the line that a job is in. The zero value is none.
type place struct {
	lines *lines
	key   string
}

func newLines(start func(*job)) *lines { return &lines{start: start, byKey: map[string][]*job{}} }

// join puts j at the end of a key's line. The empty key has no line, so j starts at once.
func (p *place) join(l *lines, key string, j *job) {
	if key == "" {
		l.start(j)
		return
	}
	*p = place{l, key}
	l.mu.Lock()
	first := len(l.byKey[key]) == 0
	l.byKey[key] = append(l.byKey[key], j)
	l.mu.Unlock()
	if first {
		l.start(j)
	}
}

func (p *place) taken() bool { return p.lines != nil }

// leave starts the next job, if j was the first of its line.
func (p *place) leave(j *job) {
	l, key := p.lines, p.key
	if l == nil {
		return
	}
	*p = place{}
	if next := l.remove(key, j); next != nil {
		l.start(next)
	}
}

func (l *lines) remove(key string, j *job) (next *job) {
	l.mu.Lock()
	defer l.mu.Unlock()
	line := l.byKey[key]
	switch {
	case len(line) == 0:
	case line[0] != j:
		l.byKey[key] = slices.DeleteFunc(line, func(other *job) bool { return other == j })
	case len(line) == 1:
		delete(l.byKey, key)
	default:
		line[0] = nil
		l.byKey[key] = line[1:]
		next = line[1]
	}
	return next
}

// second returns a copy of the job whose turn is next, or nil.
func (l *lines) second(key string) *job {
	l.mu.Lock()
	defer l.mu.Unlock()
	if line := l.byKey[key]; len(line) > 1 {
		return &job{lane: line[1].lane, delivery: line[1].delivery}
	}
	return nil
}

// withdraw takes out the jobs of a session whose turn has not come.
func (l *lines) withdraw(session *session) (jobs []*job) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for key, line := range l.byKey {
		kept := slices.DeleteFunc(line[1:], func(j *job) bool {
			if j.lane.session == session {
				jobs = append(jobs, j)
			}
			return j.lane.session == session
		})
		l.byKey[key] = line[:1+len(kept)]
	}
	return jobs
}
