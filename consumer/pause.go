package consumer

import (
	"context"
	"sync"
)

// pauseSwitch is whether a queue has been asked to pause.
type pauseSwitch struct {
	mu      sync.Mutex
	resumed chan struct{}      // nil unless paused
	stop    context.CancelFunc // ends the latest context that whileOn returned
}

func (p *pauseSwitch) set(paused bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case paused && p.resumed == nil:
		p.resumed = make(chan struct{})
		if p.stop != nil {
			p.stop()
		}
	case !paused && p.resumed != nil:
		close(p.resumed)
		p.resumed = nil
	}
}

func (p *pauseSwitch) paused() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.resumed != nil
}

// whileOn returns a child of ctx that ends at the next pause. If the queue is
// paused now, it returns instead a channel that is closed when it resumes.
func (p *pauseSwitch) whileOn(ctx context.Context) (on context.Context, resumed <-chan struct{}) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.resumed != nil {
		return nil, p.resumed
	}
	on, p.stop = context.WithCancel(ctx)
	return on, nil
}
