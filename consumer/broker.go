package consumer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
)

const (
	copyTimeout  = 30 * time.Second
	probeTimeout = 2 * time.Second
)

// broker is what the subscriptions of a Consumer or a Subscriber share. Copies
// go out on a connection of their own, so a blocked publish never delays an ack.
type broker struct {
	config Config
	dialer *rabbit.Dialer
	sender *rabbit.Sender
}

func newBroker(config Config) (*broker, error) {
	config = config.withDefaults()
	dialer, err := rabbit.NewDialer(rabbit.Endpoint{
		URL: config.URL, URLs: config.URLs, TLS: config.TLS, Credentials: config.Credentials, Name: config.ConnectionName,
	})
	if err := cmp.Or(err, config.validate()); err != nil {
		return nil, fmt.Errorf("consumer: %w", err)
	}
	return &broker{config: config, dialer: dialer, sender: rabbit.NewSender(dialer.Named("copies"), copyTimeout)}, nil
}

// start runs subs until ctx ends, and returns once their handlers may run. Every
// queue is declared and checked before any is consumed, and every redelivery is
// secured before any handler gets the chance to end the process.
//
// Unless it returns an error, wait must be called. That returns once all have drained.
func (b *broker) start(ctx context.Context, subs []*subscription, mayCopy func() error) (wait func() error, err error) {
	conns, err := connectAll(ctx, subs, mayCopy)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(ctx)
	results := make(chan error, len(subs))
	for i, sub := range subs {
		go func() { results <- sub.run(ctx, conns[i]) }()
	}
	wait = func() (err error) {
		defer cancel()
		for range subs {
			err = errors.Join(err, <-results)
		}
		return err
	}

	for _, sub := range subs {
		select {
		case err = <-sub.started:
		case <-ctx.Done():
			err = ctx.Err()
		}
		if err != nil {
			cancel()
			_ = wait() // No handler has run, so there is nothing to report of the drain.
			return nil, err
		}
	}
	for _, sub := range subs {
		sub.scheduler.release()
	}
	return wait, nil
}

func connectAll(ctx context.Context, subs []*subscription, mayCopy func() error) (conns []*rabbit.Conn, err error) {
	defer func() {
		for i := 0; err != nil && i < len(conns); i++ {
			conns[i].Shut()
		}
	}()
	for _, sub := range subs {
		conn, err := sub.connectFirst(ctx)
		if err != nil {
			return conns, err
		}
		conns = append(conns, conn)
	}
	return conns, mayCopy()
}

// refused reports whether trying again cannot help, as the broker said no to the
// settings or the user, or the queue is of a kind that we cannot consume.
func refused(err error) bool {
	return errors.Is(err, errStream) || errors.Is(err, errNotShared) ||
		rabbit.HasCode(err, amqp.AccessRefused, amqp.NotAllowed, amqp.PreconditionFailed, amqp.CommandInvalid, amqp.ResourceLocked)
}

// checkMayCopy finds out now, not at the first failed message, whether the user
// may publish. Only a refusal counts: a broker that blocks publishers needs its
// consumers to start.
func (b *broker) checkMayCopy() error {
	probe := rabbit.NewSender(b.dialer.Named("probe"), probeTimeout)
	defer probe.Close(0)
	if err := probe.Probe(); errors.Is(err, rabbit.ErrRefused) {
		return fmt.Errorf("consumer: retrying and parking need write permission on amq.default: %w", err)
	}
	return nil
}
