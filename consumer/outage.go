package consumer

import (
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/watermilldedup/watermill-dedup/internal/policy"
	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
)

// outageAfter is how many different messages must fail, with no success since
// they first did, for an outage to begin.
const outageAfter = 16

// In an outage every run is a probe. The first ones go at full speed, as a run of
// bad messages looks the same, and the healthy ones behind it must be reached.
const (
	probeRate       = 0.5 // a second, for each source
	firstMainProbes = 750
	firstCopyProbes = 250
)

// heldGrace is how long after the last held message was due an outage is still
// reported. If none has failed again by then, another replica has handled them.
const heldGrace = 15 * time.Second

// outage tells a dependency that is down from messages that are bad.
//
// A message that fails on although another has succeeded since it first failed is
// bad, and is no sign of an outage. That is how a run of bad messages comes to
// be parked once a healthy one has got through.
type outage struct {
	disabled bool
	log      *slog.Logger

	lastSuccess atomic.Int64 // when that run began, in Unix nanoseconds
	suspected   atomic.Bool  // whether failing holds anything
	limiters    atomic.Pointer[[policy.FromSuspect + 1]*rate.Limiter]

	mu        sync.Mutex
	failing   map[string]struct{}
	lastErr   error
	heldUntil time.Time // when the last of the held messages is due
}

// newOutage returns a detector that never fires if the queue has no retries, or
// is ordered and so has only one message to judge by.
func newOutage(config Config, log *slog.Logger) *outage {
	return &outage{disabled: config.IgnoreOutages || config.Ordered || len(config.RetryDelays) == 0, log: log, failing: map[string]struct{}{}}
}

// probes returns what paces the jobs from source, or nil outside an outage.
func (o *outage) probes(source policy.Source) *rate.Limiter {
	if limiters := o.limiters.Load(); limiters != nil {
		return limiters[source]
	}
	return nil
}

// succeeded notes a handler that really ran, from started, and succeeded. It
// reports whether that ended an outage.
func (o *outage) succeeded(started time.Time) (ended bool) {
	for {
		last := o.lastSuccess.Load()
		if started.UnixNano() <= last || o.lastSuccess.CompareAndSwap(last, started.UnixNano()) {
			break
		}
	}
	if !o.suspected.Load() {
		return false
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	clear(o.failing)
	o.suspected.Store(false)
	ended = o.limiters.Swap(nil) != nil
	if ended {
		o.log.Info("consumer: a message succeeded, so the outage is over")
	}
	return ended
}

// failed notes a failure of j that a retry may cure, and reports whether there
// is an outage.
func (o *outage) failed(j *job, err error) bool {
	if o.disabled {
		return false
	}
	firstFailed := j.history.FailedAt
	if firstFailed.IsZero() {
		firstFailed = j.started
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	o.lastErr = err
	if o.limiters.Load() != nil {
		return true
	}
	if firstFailed.UnixNano() <= o.lastSuccess.Load() {
		return false
	}
	o.failing[rabbit.IdentityOf(&j.delivery)] = struct{}{}
	o.suspected.Store(true)
	if len(o.failing) < outageAfter {
		return false
	}
	o.limiters.Store(&[...]*rate.Limiter{
		policy.FromMain:    rate.NewLimiter(probeRate, firstMainProbes),
		policy.FromDue:     rate.NewLimiter(probeRate, firstCopyProbes),
		policy.FromSuspect: rate.NewLimiter(probeRate, 1),
	})
	o.log.Error("consumer: many messages fail and none succeeds; probing, and spending no attempts, until one does", "error", err)
	return true
}

// held notes a message that the outage has put off until due.
func (o *outage) held(due time.Time) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if due.After(o.heldUntil) {
		o.heldUntil = due
	}
}

// problem describes the outage, if messages are being held for one.
func (o *outage) problem() error {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.limiters.Load() == nil || time.Since(o.heldUntil) > heldGrace {
		return nil
	}
	return fmt.Errorf("%w: many messages fail and none succeeds, so they are held; the latest error is: %s", ErrOutage, o.lastErr.Error())
}
