package rabbit

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cenkalti/backoff/v5"
	amqp "github.com/rabbitmq/amqp091-go"
	"golang.org/x/sync/semaphore"
)

// The confirm window is counted in slots: a message takes one for each slotSize
// bytes, which bounds both the messages and the bytes in flight.
const (
	windowSlots = 4096
	slotSize    = 16 << 10
	chunkSlots  = windowSlots / 4
	maxNacks    = 5
)

// Errors of [Sender.Send].
var (
	ErrUnroutable  = errors.New("no queue took the message")
	ErrRefused     = errors.New("the broker refused the message")
	ErrUnconfirmed = errors.New("the broker has not confirmed the message, but may have it")
	ErrClosed      = errors.New("the publisher is closed")

	ErrPartlyRefused = fmt.Errorf("%w for a queue that may be full or without a quorum; other queues may have it", ErrRefused)
)

// Sender publishes with confirms on a connection of its own, which it opens
// when needed. It is safe for concurrent use.
type Sender struct {
	dialer   *Dialer
	timeout  time.Duration
	window   *semaphore.Weighted
	ctx      context.Context // ends when Close stops waiting
	cancel   context.CancelCauseFunc
	shared   atomic.Pointer[confirmChannel]
	deadline atomic.Pointer[sharedDeadline]
	dialing  *semaphore.Weighted // It guards the three fields below.

	conn      *Conn
	refusal   error // It is the latest refused login.
	refusedAt time.Time

	mu     sync.Mutex
	closed bool
	calls  sync.WaitGroup
}

// NewSender returns a Sender that gives each window's worth of messages timeout
// to be confirmed.
func NewSender(dialer *Dialer, timeout time.Duration) *Sender {
	s := &Sender{dialer: dialer, timeout: timeout, window: semaphore.NewWeighted(windowSlots), dialing: semaphore.NewWeighted(1)}
	s.ctx, s.cancel = context.WithCancelCause(context.Background())
	return s
}

// Tally counts what became of the messages of one call.
type Tally struct{ Confirmed, Returned int }

// sendCall is the state of one call of Send.
type sendCall struct {
	messages []*Outgoing
	tally    Tally
	// checkedFrame is the smallest frame that all the messages are known to fit, or
	// zero before the first check.
	checkedFrame int
}

// fit checks every message of the call, so that none goes out ahead of one that
// cannot.
func (c *sendCall) fit(frameSize int) error {
	if c.checkedFrame > 0 && frameSize >= c.checkedFrame {
		return nil
	}
	for i, m := range c.messages {
		if err := m.Fit(frameSize); err != nil {
			return fmt.Errorf("message %d of %d: %w", i+1, len(c.messages), err)
		}
	}
	c.checkedFrame = frameSize
	return nil
}

// Send returns nil once the broker has confirmed and routed every message. It
// sends again, on a new connection if need be, whatever is left unconfirmed.
// The messages must pass [Outgoing.Validate].
//
// A nacked message is sent again only if it can reach no other queue. Otherwise
// the call ends with [ErrPartlyRefused].
//
// If one does not fit the connection's frame, it returns [ErrInvalid] and has sent
// none. Should a reconnect shrink the frame after some were sent, it returns
// [ErrUnconfirmed] or [ErrRefused] instead.
//
// A refused login ends it at once with [ErrLoginRefused], and with
// [ErrUnconfirmed] too if the broker may have a message that it did not answer.
func (s *Sender) Send(messages ...*Outgoing) (Tally, error) {
	if !s.enter() {
		return Tally{}, ErrClosed
	}
	defer s.calls.Done()
	call := &sendCall{messages: messages}
	if err := s.checkFitEarly(call); err != nil {
		return Tally{}, err
	}
	for len(messages) > 0 {
		n, slots := 0, 0
		for ; n < len(messages) && slots < chunkSlots; n++ {
			slots += 1 + len(messages[n].Body)/slotSize
		}
		if err := s.sendChunk(call, messages[:n], min(slots, windowSlots)); err != nil {
			return call.tally, err
		}
		if call.tally.Returned > 0 {
			return call.tally, ErrUnroutable
		}
		messages = messages[n:]
	}
	return call.tally, nil
}

// checkFitEarly checks the call against the latest connection, so that an oversized
// message waits neither for the window nor for a broker that is down.
func (s *Sender) checkFitEarly(call *sendCall) error {
	latest := s.shared.Load()
	if latest == nil {
		return nil
	}
	unfit := call.fit(latest.conn.FrameSize())
	if unfit == nil || !latest.conn.IsClosed() {
		return unfit
	}
	// The broker may have come back with a larger frame, which is worth one dial.
	ctx, cancel := context.WithTimeout(s.ctx, s.timeout)
	defer cancel()
	fresh, err := s.sharedChannel(ctx)
	if err != nil {
		return unfit
	}
	return call.fit(fresh.conn.FrameSize())
}

func (s *Sender) sendChunk(call *sendCall, messages []*Outgoing, slots int) error {
	ctx := s.sendContext()
	if err := s.window.Acquire(ctx, int64(slots)); err != nil {
		return fmt.Errorf("%w: earlier messages fill the window: %w", ErrUnconfirmed, context.Cause(ctx))
	}
	defer s.window.Release(int64(slots))

	var pauses backoff.BackOff
	alone, unanswered, nacks := false, false, 0
	for {
		result := s.try(ctx, call, messages, alone)
		call.tally.Confirmed += result.confirmed
		call.tally.Returned += result.returned
		messages = result.unsettled
		if len(messages) == 0 {
			return nil
		}
		unanswered = unanswered || result.unanswered
		switch {
		case errors.Is(result.err, ErrInvalid):
			return unfitError(result.err, call.tally, unanswered)
		case errors.Is(result.err, ErrLoginRefused) && unanswered:
			return fmt.Errorf("%w: %w", ErrUnconfirmed, result.err)
		case errors.Is(result.err, ErrLoginRefused):
			return result.err
		case closedChannel(result.err) && alone:
			return fmt.Errorf("%w: %w", ErrRefused, result.err)
		case closedChannel(result.err):
			// Any call may have caused it, so try again where that harms no other.
			alone = true
			continue
		case errors.Is(result.err, errNacked) && slices.ContainsFunc(messages, (*Outgoing).mayFanOut):
			// One queue's refusal nacks the message, though the others have taken it.
			return ErrPartlyRefused
		case errors.Is(result.err, errNacked):
			nacks++
			if nacks == maxNacks {
				return fmt.Errorf("%w: its queue may be full, or without a quorum", ErrRefused)
			}
		}
		if pauses == nil {
			pauses = NewBackOff()
		}
		select {
		case <-time.After(pauses.NextBackOff()):
		case <-ctx.Done():
			return fmt.Errorf("%w: %w: %w", ErrUnconfirmed, result.err, context.Cause(ctx))
		}
	}
}

// unfitError is the error of a call with a message that does not fit the frame.
// It wraps ErrInvalid only if nothing was sent, as that is what ErrInvalid promises.
func unfitError(unfit error, tally Tally, unanswered bool) error {
	switch {
	case unanswered:
		return fmt.Errorf("%w: after reconnecting, %s", ErrUnconfirmed, unfit.Error())
	case tally != Tally{}:
		return fmt.Errorf("%w: after reconnecting, %s", ErrRefused, unfit.Error())
	}
	return unfit
}

// closedChannel reports whether the broker closed a channel over a message.
func closedChannel(err error) bool {
	var exception *amqp.Error
	return errors.As(err, &exception) && exception.Server && exception.Recover
}

// try sends messages once: on the shared channel, or alone on one of their own.
func (s *Sender) try(ctx context.Context, call *sendCall, messages []*Outgoing, alone bool) batchResult {
	channel, err := s.sharedChannel(ctx)
	if err == nil && alone {
		channel, err = openConfirmChannel(ctx, channel.conn, len(messages))
	}
	if errors.Is(err, ErrLoginRefused) {
		return batchResult{unsettled: messages, err: err}
	}
	if err != nil {
		return batchResult{unsettled: messages, err: fmt.Errorf("%v", err)} //nolint:errorlint // not the messages' fault, so not to be matched
	}
	if alone {
		defer context.AfterFunc(ctx, channel.conn.Abort)()
		defer channel.ch.Close()
	}
	if err := call.fit(channel.conn.FrameSize()); err != nil {
		return batchResult{unsettled: messages, err: err}
	}
	return channel.send(ctx, messages)
}

// sharedChannel returns the channel that calls share, opening it and its
// connection if they are closed.
func (s *Sender) sharedChannel(ctx context.Context) (*confirmChannel, error) {
	if shared := s.shared.Load(); shared != nil && !shared.ch.IsClosed() {
		return shared, nil
	}
	waitingSince := time.Now()
	if err := s.dialing.Acquire(ctx, 1); err != nil {
		return nil, errors.New("still connecting to RabbitMQ")
	}
	defer s.dialing.Release(1)
	if shared := s.shared.Load(); shared != nil && !shared.ch.IsClosed() {
		return shared, nil
	}
	if s.conn == nil || s.conn.IsClosed() {
		// Calls that waited for one dial share its refusal. If each dialled in turn,
		// the last would time out, and the broker would see a storm of bad logins.
		if s.refusedAt.After(waitingSince) {
			return nil, s.refusal
		}
		conn, err := s.dialer.Dial(ctx)
		if errors.Is(err, ErrLoginRefused) {
			s.refusal = err
			s.refusedAt = time.Now()
		}
		if err != nil {
			return nil, err
		}
		s.conn = conn
	}
	shared, err := openConfirmChannel(ctx, s.conn, windowSlots)
	if err != nil {
		s.conn.Abort()
		return nil, err
	}
	s.shared.Store(shared)
	return shared, nil
}

// Probe finds out whether the user may publish to queues, with an empty message
// that no queue takes.
func (s *Sender) Probe() error {
	_, err := s.Send(&Outgoing{Key: "dedup-probe-" + rand.Text(), Optional: true})
	return err
}

// WithChannel runs fn on a spare channel, connecting first if need be.
func (s *Sender) WithChannel(fn func(*amqp.Channel) error) error {
	if !s.enter() {
		return ErrClosed
	}
	defer s.calls.Done()
	ctx, cancel := context.WithTimeout(s.ctx, s.timeout)
	defer cancel()
	shared, err := s.sharedChannel(ctx)
	if err != nil {
		return err
	}
	return shared.conn.WithChannel(ctx, fn)
}

func (s *Sender) enter() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.closed {
		s.calls.Add(1)
	}
	return !s.closed
}

// Close refuses new calls, gives those in progress grace to finish, fails the
// rest, and closes the connection.
func (s *Sender) Close(grace time.Duration) {
	s.mu.Lock()
	s.closed = true
	s.mu.Unlock()

	defer s.cancel(ErrClosed)
	defer time.AfterFunc(grace, func() { s.cancel(ErrClosed) }).Stop()
	s.calls.Wait()
	if s.conn != nil {
		s.conn.Shut()
	}
}
