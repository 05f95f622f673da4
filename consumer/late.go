package consumer

import (
	"sync"
	"sync/atomic"
	"time"

	lru "github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/watermilldedup/watermill-dedup/internal/invoke"
	"github.com/watermilldedup/watermill-dedup/internal/policy"
	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
)

const (
	maxLateFailures = 4096
	lateFailureTTL  = time.Hour
)

// lateFailures is the failures of messages that the broker had already taken
// back, after its consumer timeout or with a lost connection. Each stands in for
// its message's next run in this process, so that it is counted after all.
type lateFailures struct {
	until atomic.Int64 // when the last one expires, in Unix seconds

	mu         sync.Mutex
	byIdentity *lru.LRU[string, lateFailure]
}

type lateFailure struct {
	result  invoke.Result
	expires time.Time
}

func newLateFailures() *lateFailures {
	byIdentity, _ := lru.NewLRU[string, lateFailure](maxLateFailures, nil) // It fails only for a size below one.
	return &lateFailures{byIdentity: byIdentity}
}

func (l *lateFailures) add(j *job, result invoke.Result) {
	identity, expires := rabbit.IdentityOf(&j.delivery), time.Now().Add(lateFailureTTL)
	l.mu.Lock()
	defer l.mu.Unlock()
	l.byIdentity.Add(identity, lateFailure{result, expires})
	l.until.Store(expires.Unix())
}

// take returns the failure that j's message has yet to be charged with, if any.
func (l *lateFailures) take(j *job) (invoke.Result, bool) {
	firstDelivery := j.lane.source == policy.FromMain && !j.delivery.Redelivered
	if firstDelivery || j.looking || j.started.Unix() > l.until.Load() {
		return invoke.Result{}, false
	}
	identity := rabbit.IdentityOf(&j.delivery)
	l.mu.Lock()
	defer l.mu.Unlock()
	failure, found := l.byIdentity.Peek(identity)
	l.byIdentity.Remove(identity)
	return failure.result, found && j.started.Before(failure.expires)
}
