package rabbit

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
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
)

// Sender publishes with confirms on a connection of its own, which it opens
// when needed. It is safe for concurrent use.
type Sender struct {
	dialer  *Dialer
	timeout time.Duration
	window  *semaphore.Weighted
	ctx     context.Context // ends when Close stops waiting
	cancel  context.CancelCauseFunc
	shared  atomic.Pointer[confirmChannel]
	dialing *semaphore.Weighted // It guards the three fields below.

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

// Send returns nil once the broker has confirmed and routed every message. It
// sends again, on a new connection if need be, whatever is left unconfirmed.
// The messages must be valid.
//
// A refused login ends it at once with [ErrLoginRefused], and with
// [ErrUnconfirmed] too if the broker may have a message that it did not answer.
func (s *Sender) Send(messages ...*Outgoing) (tally Tally, err error) {
	if !s.enter() {
		return tally, ErrClosed
	}
	defer s.calls.Done()
	for len(messages) > 0 && err == nil {
		n, slots := 0, 0
		for ; n < len(messages) && slots < chunkSlots; n++ {
			slots += 1 + len(messages[n].Body)/slotSize
		}
		err = s.sendChunk(messages[:n], min(slots, windowSlots), &tally)
		messages = messages[n:]
		if err == nil && tally.Returned > 0 {
			err = ErrUnroutable
		}
	}
	return tally, err
}

func (s *Sender) sendChunk(messages []*Outgoing, slots int, tally *Tally) error {
	ctx, cancel := context.WithTimeout(s.ctx, s.timeout)
	defer cancel()
	if err := s.window.Acquire(ctx, int64(slots)); err != nil {
		return fmt.Errorf("%w: earlier messages fill the window: %w", ErrUnconfirmed, context.Cause(ctx))
	}
	defer s.window.Release(int64(slots))

	var pauses backoff.BackOff
	alone, unanswered, nacks := false, false, 0
	for {
		result := s.try(ctx, messages, alone)
		tally.Confirmed += result.confirmed
		tally.Returned += result.returned
		messages = result.unsettled
		if len(messages) == 0 {
			return nil
		}
		unanswered = unanswered || result.unanswered
		switch {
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

// closedChannel reports whether the broker closed a channel over a message.
func closedChannel(err error) bool {
	var exception *amqp.Error
	return errors.As(err, &exception) && exception.Server && exception.Recover
}

// try sends messages once: on the shared channel, or alone on one of their own.
func (s *Sender) try(ctx context.Context, messages []*Outgoing, alone bool) batchResult {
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
