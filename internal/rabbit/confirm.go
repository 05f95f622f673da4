package rabbit

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	amqp "github.com/rabbitmq/amqp091-go"
)

// confirmChannel is a channel in confirm mode that many calls share.
//
// A return is read off the wire before its confirm, and the returns channel has
// room for a whole window. So once a call has its confirms, any return of its
// own is in that channel or already marked, and the call drains it to find out.
type confirmChannel struct {
	conn    *Conn
	ch      *amqp.Channel
	returns chan amqp.Return
	// closeErr waits for the channel to close, and says why it did.
	closeErr func() error

	mu      sync.Mutex
	pending map[*pendingBatch]struct{}
}

// pendingBatch is one call's messages while they wait for the broker's answers.
type pendingBatch struct {
	messages []*Outgoing
	returned []bool // It stays nil until a message is returned.
}

// batchResult is what the broker made of a batch.
type batchResult struct {
	confirmed, returned int
	// unsettled holds the messages that were nacked, not answered or not sent,
	// and err says why.
	unsettled []*Outgoing
	err       error
	// unanswered is set if the broker may have one of the unsettled messages.
	unanswered bool
}

var errNacked = errors.New("the broker refused the message; its queue may be full or without a quorum")

func openConfirmChannel(ctx context.Context, conn *Conn, window int) (*confirmChannel, error) {
	defer context.AfterFunc(ctx, conn.Abort)()
	ch, err := conn.Channel()
	if err != nil {
		return nil, err
	}
	closed := ch.NotifyClose(make(chan *amqp.Error, 1))
	c := &confirmChannel{
		conn: conn, ch: ch, pending: map[*pendingBatch]struct{}{},
		returns: ch.NotifyReturn(make(chan amqp.Return, window)),
		closeErr: sync.OnceValue(func() error {
			if exception := <-closed; exception != nil {
				return exception
			}
			return amqp.ErrClosed
		}),
	}
	return c, ch.Confirm(false)
}

// send publishes messages and waits for the broker's answers. If ctx ends first
// it aborts the connection, so that nothing unanswered outlives its window.
func (c *confirmChannel) send(ctx context.Context, messages []*Outgoing) batchResult {
	batch := &pendingBatch{messages: messages}
	c.mu.Lock()
	c.pending[batch] = struct{}{}
	c.mu.Unlock()

	// The confirms are deferred ones because amqp091's confirm listeners can
	// report a nacked message as acked when a later multiple-ack overtakes it.
	confirms := make([]*amqp.DeferredConfirmation, 0, len(messages))
	var result batchResult
	for _, m := range messages {
		confirm, err := c.ch.PublishWithDeferredConfirm(m.Exchange, m.Key, m.mandatory(), false, m.Publishing)
		if err != nil {
			result.err = err
			break
		}
		confirms = append(confirms, confirm)
	}
	if err := c.awaitConfirms(ctx, confirms); err != nil {
		result.err = err
	}

	c.collectReturns(batch)
	for i, m := range messages {
		switch {
		case i >= len(confirms) || !confirms[i].Acked():
			result.unsettled = append(result.unsettled, m)
		case batch.returned != nil && batch.returned[i]:
			result.returned++
		default:
			m.Sent = true
			result.confirmed++
		}
	}
	// A lost channel ends its confirms just as a nack does, so a message without an
	// ack is known to be nacked only while the channel lasts.
	unacked := len(confirms) - result.confirmed - result.returned
	result.unanswered = unacked > 0 && (ctx.Err() != nil || c.ch.IsClosed())
	switch {
	case len(result.unsettled) == 0:
		result.err = nil
	case ctx.Err() == nil && c.ch.IsClosed():
		result.err = c.closeErr()
	case result.err == nil:
		result.err = errNacked
	}
	return result
}

func (c *confirmChannel) awaitConfirms(ctx context.Context, confirms []*amqp.DeferredConfirmation) error {
	// The last confirm usually brings the rest, so starting there waits only once.
	for _, confirm := range slices.Backward(confirms) {
		if confirm.Acked() {
			continue
		}
		select {
		case <-confirm.Done():
		case <-ctx.Done():
			c.conn.Abort()
			if state := c.conn.blocked.Load(); state != nil && state.Active {
				return fmt.Errorf("the broker is blocking publishers: %s", state.Reason)
			}
			return errors.New("the broker did not confirm")
		}
	}
	return nil
}

// collectReturns marks every return so far in the batch that it belongs to, and
// then stops tracking finished, whose marks are complete.
func (c *confirmChannel) collectReturns(finished *pendingBatch) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for len(c.returns) > 0 {
		returned := <-c.returns
		for batch := range c.pending {
			batch.markReturned(&returned)
		}
	}
	delete(c.pending, finished)
}

// markReturned marks each message that r could be, as a return carries no delivery
// tag. Only copies of one message on one route are ambiguous, and all of them fail.
func (b *pendingBatch) markReturned(r *amqp.Return) {
	for i, m := range b.messages {
		if m.MessageId == r.MessageId && m.Key == r.RoutingKey && m.Exchange == r.Exchange && bytes.Equal(m.Body, r.Body) {
			if b.returned == nil {
				b.returned = make([]bool, len(b.messages))
			}
			b.returned[i] = true
		}
	}
}
