package rabbit

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"sync"

	amqp "github.com/rabbitmq/amqp091-go"
)

// line is a channel in confirm mode that many calls share.
//
// A return is read off the wire before its confirm, and the returns channel has
// room for a whole window. So once a call has its confirms, any return of its
// own is in that channel or already marked, and the call drains it to find out.
type line struct {
	conn    *Conn
	ch      *amqp.Channel
	returns chan amqp.Return
	// closeErr waits for the channel to close, and says why it did.
	closeErr func() error

	mu      sync.Mutex
	flights map[*flight]struct{}
}

// flight is one call's messages on a line.
type flight struct {
	messages []*Outgoing
	returned []bool // nil until one is
}

// verdict is what the broker made of a flight.
type verdict struct {
	confirmed, returned int
	unsettled           []*Outgoing // nacked, or never answered
	err                 error       // why some are unsettled
}

var errNacked = errors.New("the broker refused the message; its queue may be full or without a quorum")

func openLine(ctx context.Context, conn *Conn, window int) (*line, error) {
	defer context.AfterFunc(ctx, conn.Abort)()
	ch, err := conn.Channel()
	if err != nil {
		return nil, err
	}
	closed := ch.NotifyClose(make(chan *amqp.Error, 1))
	l := &line{
		conn: conn, ch: ch, flights: map[*flight]struct{}{},
		returns: ch.NotifyReturn(make(chan amqp.Return, window)),
		closeErr: sync.OnceValue(func() error {
			if exception := <-closed; exception != nil {
				return exception
			}
			return amqp.ErrClosed
		}),
	}
	return l, ch.Confirm(false)
}

// send publishes messages and waits for the broker's answers. If ctx ends first
// it aborts the connection, so that nothing unanswered outlives its window.
func (l *line) send(ctx context.Context, messages []*Outgoing) verdict {
	f := &flight{messages: messages}
	l.mu.Lock()
	l.flights[f] = struct{}{}
	l.mu.Unlock()

	// Deferred confirms, as amqp091's confirm listeners can report a nacked
	// message as acked when a later multiple-ack overtakes it.
	confirms := make([]*amqp.DeferredConfirmation, 0, len(messages))
	var v verdict
	for _, m := range messages {
		confirm, err := l.ch.PublishWithDeferredConfirm(m.Exchange, m.Key, !m.Optional, false, m.Publishing)
		if v.err = err; err != nil {
			break
		}
		confirms = append(confirms, confirm)
	}
	if err := l.await(ctx, confirms); err != nil {
		v.err = err
	}

	l.land(f)
	for i, m := range messages {
		switch {
		case i >= len(confirms) || !confirms[i].Acked():
			v.unsettled = append(v.unsettled, m)
		case f.returned != nil && f.returned[i]:
			v.returned++
		default:
			m.Sent = true
			v.confirmed++
		}
	}
	switch {
	case len(v.unsettled) == 0:
		v.err = nil
	case ctx.Err() == nil && l.ch.IsClosed():
		v.err = l.closeErr()
	case v.err == nil:
		v.err = errNacked
	}
	return v
}

func (l *line) await(ctx context.Context, confirms []*amqp.DeferredConfirmation) error {
	for i := len(confirms) - 1; i >= 0; i-- { // the last usually brings the rest
		if confirms[i].Acked() {
			continue
		}
		select {
		case <-confirms[i].Done():
		case <-ctx.Done():
			l.conn.Abort()
			if state := l.conn.blocked.Load(); state != nil && state.Active {
				return fmt.Errorf("the broker is blocking publishers: %s", state.Reason)
			}
			return errors.New("the broker did not confirm")
		}
	}
	return nil
}

// land marks every return so far, and takes f off the line.
func (l *line) land(f *flight) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for len(l.returns) > 0 {
		returned := <-l.returns
		for other := range l.flights {
			other.mark(&returned)
		}
	}
	delete(l.flights, f)
}

// mark marks each message that r could be, as a return carries no delivery tag.
// Only copies of one message on one route are ambiguous, and all of them fail.
func (f *flight) mark(r *amqp.Return) {
	for i, m := range f.messages {
		if m.MessageId == r.MessageId && m.Key == r.RoutingKey && m.Exchange == r.Exchange && bytes.Equal(m.Body, r.Body) {
			if f.returned == nil {
				f.returned = make([]bool, len(f.messages))
			}
			f.returned[i] = true
		}
	}
}
