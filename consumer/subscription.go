package consumer

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/cenkalti/backoff/v5"
	"golang.org/x/time/rate"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/clock"
	"github.com/watermilldedup/watermill-dedup/internal/invoke"
	"github.com/watermilldedup/watermill-dedup/internal/policy"
	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
)

const (
	// startTimeout is how long a broker that is not up yet is waited for.
	startTimeout = 30 * time.Second
	// setUpTimeout bounds connecting and declaring, and each later request.
	setUpTimeout = time.Minute
	// abandonAfter is how long handlers get once their contexts are cancelled.
	abandonAfter = 3 * time.Second
)

// ErrDrainTimeout means that shutdown had to cancel handlers. The broker has
// their messages back.
var ErrDrainTimeout = errors.New("consumer: work was still running after Config.DrainTimeout")

// subscription consumes one queue, across reconnects and pauses. A delivery goes:
//
//	session, window   how much is in hand
//	intake.go         may it run as it is?
//	order.go          is it its key's turn?
//	scheduler         what may run now
//	run.go            the handler, and its verdict
//	settle.go         ack, or copy and ack
type subscription struct {
	*topology
	config Config // as it holds for this queue
	policy policy.Settings
	dialer *rabbit.Dialer
	log    *slog.Logger
	handle func(*run, *message.Message) invoke.Result

	orderBy   dedup.KeyFunc  // nil unless the queue has OrderBy
	keyless   rate.Sometimes // paces the warning of messages that have no such key
	turns     *lines         // of jobs that are to run, by key
	moves     *lines         // of jobs that are to be copied, by key
	isolation *lines         // of jobs that may be crashing the process

	copier    *copier
	scheduler *scheduler
	outage    *outage
	late      *lateFailures
	pause     pauseSwitch
	health    health
	bytes     [policy.FromSuspect + 1]atomic.Int64 // in hand, by source
	trusting  atomic.Bool                          // a suspect has run here, and the process lives

	began       time.Time
	hadSession  bool
	started     chan error    // gets nil once handlers could run, or why they never will
	up          chan struct{} // closed then too
	firstReport sync.Once
	stopped     <-chan struct{} // closed when shutdown begins
	handlers    context.Context // cancelled after DrainTimeout
	abandoned   context.Context // cancelled a little later
	sessions    sync.WaitGroup
	jobs        sync.WaitGroup // in hand, also of sessions that have been lost
}

func (b *broker) newSubscription(q Queue) (*subscription, error) {
	config := b.config.forQueue(q)
	t, err := newTopology(config, q)
	if err != nil {
		return nil, fmt.Errorf("consumer: queue %.80q: %w", q.Name, err)
	}
	s := &subscription{
		topology: t, config: config, policy: policy.Settings{RetryDelays: config.RetryDelays, Ordered: t.ordered}, orderBy: q.OrderBy, keyless: rate.Sometimes{Interval: 10 * time.Minute},
		dialer: b.dialer.Named(t.name()), log: config.Logger.With("queue", t.name()),
		late: newLateFailures(), started: make(chan error, 1), up: make(chan struct{}),
	}
	s.copier = &copier{topology: t, sender: b.sender, dialer: s.dialer, log: s.log}
	s.outage = newOutage(config, s.log)
	s.scheduler = newScheduler(config, s.outage, s.runJob)
	s.turns = newLines(s.scheduler.add)
	s.isolation = newLines(s.scheduler.add)
	s.moves = newLines(func(j *job) { go s.moveInTurn(j) })
	s.health.setBroker(errNotRunning)
	return s, nil
}

func (s *subscription) failed(err error) error {
	return fmt.Errorf("consumer: queue %q: %w", s.name(), err)
}

// connect returns a connection on which everything has been declared.
func (s *subscription) connect(ctx context.Context) (*rabbit.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, setUpTimeout)
	defer cancel()
	conn, err := s.dialer.Dial(ctx)
	if err != nil {
		return nil, err
	}
	if err := s.declare(ctx, conn, s.log); err != nil {
		conn.Shut()
		return nil, err
	}
	conn.ReceiveOnly() // Copies go through the sender.
	return conn, nil
}

// connectFirst waits for a broker that is unreachable, but not for one that refuses.
func (s *subscription) connectFirst(ctx context.Context) (*rabbit.Conn, error) {
	conn, err := backoff.Retry(ctx, func() (*rabbit.Conn, error) {
		conn, err := s.connect(ctx)
		if refused(err) {
			return nil, backoff.Permanent(err)
		}
		return conn, err
	}, backoff.WithBackOff(rabbit.NewBackOff()), backoff.WithMaxElapsedTime(startTimeout), backoff.WithNotify(s.disconnected))
	if err != nil {
		return nil, s.failed(err)
	}
	return conn, nil
}

func (s *subscription) disconnected(err error, pause time.Duration) {
	s.health.setBroker(err)
	s.log.Warn("consumer: not connected to RabbitMQ; trying again", "error", err, "in", pause.Round(time.Millisecond))
}

// reportStart tells broker.start how the start went. Only the first report counts.
func (s *subscription) reportStart(err error) {
	s.firstReport.Do(func() {
		s.started <- err
		close(s.up)
	})
}

// run consumes, first on conn, until ctx ends, and then drains.
func (s *subscription) run(ctx context.Context, conn *rabbit.Conn) error {
	named, err := invoke.Named(context.WithoutCancel(ctx), s.name())
	if err != nil {
		conn.Shut()
		s.reportStart(s.failed(err))
		return nil
	}
	var cancelHandlers context.CancelCauseFunc
	var abandon context.CancelFunc
	s.handlers, cancelHandlers = context.WithCancelCause(named)
	s.abandoned, abandon = context.WithCancel(context.Background())
	s.began = time.Now()
	s.stopped = ctx.Done()
	s.sessions.Go(func() { s.keepAlive(ctx) })

	for ctx.Err() == nil {
		on, resumed := s.pause.whileOn(ctx)
		if on != nil {
			s.consume(on, conn)
			conn = nil
			continue
		}
		if conn != nil {
			conn.Shut()
			conn = nil
		}
		s.health.setBroker(errResuming)
		s.reportStart(nil)
		select {
		case <-resumed:
		case <-ctx.Done():
		}
	}
	if conn != nil {
		conn.Shut()
	}
	s.health.setBroker(errNotRunning)
	err = s.drain(cancelHandlers, abandon)
	s.deleteTemporaryHelpers()
	return err
}

// consume keeps a session open until ctx ends, beginning with conn if there is
// one. The last session winds down in the background, so that a slow handler
// cannot delay a resume.
func (s *subscription) consume(ctx context.Context, conn *rabbit.Conn) {
	for pauses := rabbit.NewBackOff(); conn != nil || ctx.Err() == nil; conn = nil {
		began := time.Now()
		err := s.runSession(ctx, conn)
		if ctx.Err() != nil {
			return
		}
		if refused(err) {
			s.reportStart(s.failed(err))
		}
		if time.Since(began) > pauses.MaxInterval {
			pauses.Reset()
		}
		pause := pauses.NextBackOff()
		s.disconnected(err, pause)
		clock.Sleep(ctx, pause)
	}
}

// runSession returns why the session was lost, or once ctx ends.
func (s *subscription) runSession(ctx context.Context, conn *rabbit.Conn) (err error) {
	if conn == nil {
		conn, err = s.connect(ctx)
		if err != nil {
			return err
		}
	}
	l := &link{lifetime: newLifetime(context.Background(), ctx), sub: s, conn: conn, resumed: s.hadSession}
	s.hadSession = true
	closed := make(chan struct{})
	s.sessions.Go(func() {
		defer close(closed)
		l.serve()
	})
	<-l.stopping.Done()
	// An ordered queue's next session must not start before this one's messages are back.
	if ctx.Err() == nil || s.ordered {
		select {
		case <-closed:
		case <-s.stopped:
		}
	}
	return context.Cause(l.alive)
}

// drain waits for what is in hand, and ends whatever outlasts DrainTimeout.
func (s *subscription) drain(cancelHandlers context.CancelCauseFunc, abandon context.CancelFunc) error {
	defer s.sessions.Wait()
	defer s.scheduler.close()
	defer cancelHandlers(nil)
	defer abandon()
	drained, done := context.WithCancel(context.Background())
	go func() {
		defer done()
		s.sessions.Wait()
		s.jobs.Wait()
	}()
	if !clock.Sleep(drained, s.config.DrainTimeout) {
		return nil
	}
	cancelHandlers(ErrDrainTimeout)
	clock.Sleep(drained, min(abandonAfter, s.config.DrainTimeout))
	return fmt.Errorf("%w: queue %q", ErrDrainTimeout, s.name())
}
