package consumer

import (
	"slices"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/watermilldedup/watermill-dedup/internal/policy"
)

// minStuck is the fewest stuck handlers whose slots are given to others. Past the
// limit they keep them, so that their goroutines stay bounded.
const minStuck = 64

// scheduler decides what may run now, and runs it on its workers. Its queues are
// bounded by the windows. It starts out held.
//
// Workers live on between jobs, as a new goroutine would have to grow its stack
// for each message.
type scheduler struct {
	concurrency int
	limiter     *rate.Limiter // nil for no limit
	outage      *outage
	run         func(*job)

	mu      sync.Mutex
	work    sync.Cond
	waiting [policy.FromSuspect + 1][]*job
	count   int           // of waiting
	last    policy.Source // of the latest job, as the sources take turns
	holds   int
	workers int
	idle    int // workers that wait and have not been signalled
	waking  int // workers that have been signalled or started, and have yet to look
	stuck   int
	runTime time.Duration // a moving mean
	timer   *time.Timer   // for when a limiter allows the next start
	closed  bool
}

func newScheduler(config Config, outage *outage, run func(*job)) *scheduler {
	s := &scheduler{concurrency: config.Concurrency, outage: outage, run: run, holds: 1}
	s.work.L = &s.mu
	if config.RateLimit > 0 {
		// The burst makes up for timers, which cannot space starts finely enough.
		s.limiter = rate.NewLimiter(rate.Limit(config.RateLimit), 1+int(min(config.RateLimit/100, maxPrefetch)))
	}
	return s
}

func (s *scheduler) add(j *job) {
	if !s.tryAdd(j) {
		j.drop() // This may add the next job of its key.
	}
}

// tryAdd refuses the job of a session that has ended, as nobody would withdraw it.
func (s *scheduler) tryAdd(j *job) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if j.lane.session.alive.Err() != nil {
		return false
	}
	s.waiting[j.lane.source] = append(s.waiting[j.lane.source], j)
	s.count++
	s.wakeWorker()
	return true
}

// withdraw takes out the jobs of a session that have not started.
func (s *scheduler) withdraw(session *session) (jobs []*job) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for source := range s.waiting {
		s.waiting[source] = slices.DeleteFunc(s.waiting[source], func(j *job) bool {
			if j.lane.session == session {
				jobs = append(jobs, j)
			}
			return j.lane.session == session
		})
	}
	s.count -= len(jobs)
	return jobs
}

// hold lets nothing start until its release.
func (s *scheduler) hold() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.holds++
}

func (s *scheduler) release() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.holds--
	s.wakeWorker()
}

// addStuck counts handlers that have been given up on, or that have returned after all.
func (s *scheduler) addStuck(n int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.stuck += n
	s.wakeWorker()
}

// running returns how many slots are in use.
func (s *scheduler) running() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return min(s.workers-s.idle-s.waking, s.concurrency)
}

// jammed reports whether stuck handlers hold every slot.
func (s *scheduler) jammed() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.stuck >= s.maxWorkers()
}

func (s *scheduler) maxWorkers() int {
	return s.concurrency + min(s.stuck, max(s.concurrency, minStuck))
}

// demand tells a window how quickly the jobs from source are taken.
func (s *scheduler) demand(source policy.Source) demand {
	s.mu.Lock()
	defer s.mu.Unlock()
	d := demand{concurrency: s.concurrency, runTime: s.runTime}
	if s.limiter != nil {
		d.rate = float64(s.limiter.Limit())
	}
	if probes := s.outage.probes(source); probes != nil && probes.Tokens() < 2 && (d.rate == 0 || d.rate > probeRate) {
		d.rate = probeRate
	}
	return d
}

// close ends the workers, each when its handler has returned.
func (s *scheduler) close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = true
	s.work.Broadcast()
	if s.timer != nil {
		s.timer.Stop()
	}
}

// wakeWorker sends a worker to a job that none is on its way to. s.mu is held.
func (s *scheduler) wakeWorker() {
	switch {
	case s.holds > 0 || s.count <= s.waking || s.closed:
	case s.idle > 0:
		s.idle--
		s.waking++
		s.work.Signal()
	case s.workers < s.maxWorkers():
		s.workers++
		s.waking++
		go s.serve()
	}
}

func (s *scheduler) serve() {
	s.mu.Lock()
	defer s.mu.Unlock()
	defer s.wakeWorker() // A handler may end this goroutine while jobs wait.
	defer func() { s.workers-- }()
	s.waking--
	for !s.closed && s.workers <= s.maxWorkers() {
		now := time.Now()
		j := s.take(now)
		if j == nil {
			s.idle++
			s.work.Wait()
			s.waking--
			continue
		}
		s.wakeWorker()
		j.started = now
		s.runUnlocked(j)
		took := time.Since(now)
		if s.runTime == 0 {
			s.runTime = took
		}
		s.runTime += (took - s.runTime) / 16
	}
}

func (s *scheduler) runUnlocked(j *job) {
	s.mu.Unlock()
	defer s.mu.Lock()
	s.run(j)
}

// take returns a job that may start now, or nil. s.mu is held.
func (s *scheduler) take(now time.Time) *job {
	if s.holds > 0 || s.count == 0 {
		return nil
	}
	wait := untilToken(s.limiter, now)
	if wait > 0 {
		s.wakeAfter(wait)
		return nil
	}
	wait = time.Hour
	for range s.waiting {
		s.last = (s.last + 1) % policy.Source(len(s.waiting))
		queue := s.waiting[s.last]
		if len(queue) == 0 {
			continue
		}
		probes := s.outage.probes(s.last)
		if untilProbe := untilToken(probes, now); untilProbe > 0 {
			wait = min(wait, untilProbe)
			continue
		}
		spendToken(probes, now)
		spendToken(s.limiter, now)
		j := queue[0]
		queue[0] = nil
		s.waiting[s.last] = queue[1:]
		s.count--
		return j
	}
	s.wakeAfter(wait)
	return nil
}

func (s *scheduler) wakeAfter(d time.Duration) {
	if s.timer != nil {
		s.timer.Reset(d)
		return
	}
	s.timer = time.AfterFunc(d, s.reconsider)
}

// reconsider looks again at jobs that a limit has held back.
func (s *scheduler) reconsider() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.wakeWorker()
}

// untilToken returns how long it is until limiter, which may be nil, allows a start.
func untilToken(limiter *rate.Limiter, now time.Time) time.Duration {
	if limiter == nil {
		return 0
	}
	seconds := (1 - limiter.TokensAt(now)) / float64(limiter.Limit())
	return time.Duration(min(seconds, time.Hour.Seconds()) * float64(time.Second))
}

func spendToken(limiter *rate.Limiter, now time.Time) {
	if limiter != nil {
		limiter.ReserveN(now, 1)
	}
}
