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
	dialer, err := rabbit.NewDialer(rabbit.Endpoint{URL: config.URL, URLs: config.URLs, TLS: config.TLS})
	if err = cmp.Or(err, config.validate()); err != nil {
		return nil, fmt.Errorf("consumer: %w", err)
	}
	return &broker{config: config, dialer: dialer, sender: rabbit.NewSender(dialer, copyTimeout)}, nil
}

// subscribe opens a subscription to each of queues, or to none: all are declared
// and checked before any is consumed.
func (b *broker) subscribe(ctx context.Context, queues []Queue, mayCopy func() error) (subs []*subscription, err error) {
	defer func() {
		if err != nil {
			for _, sub := range subs {
				sub.first.close()
			}
		}
	}()
	for _, q := range queues {
		sub, err := b.connect(ctx, q)
		if err != nil {
			return subs, err
		}
		subs = append(subs, sub)
	}
	if err := mayCopy(); err != nil {
		return subs, err
	}
	for _, sub := range subs {
		if err := sub.first.consume(ctx); refused(err) {
			return subs, sub.failed(err)
		} else if err != nil {
			sub.first.end(err) // run will reconnect
		}
	}
	return subs, nil
}

// refused reports whether the broker said no to the settings or the user.
func refused(err error) bool {
	return rabbit.HasCode(err, amqp.AccessRefused, amqp.NotAllowed, amqp.PreconditionFailed, amqp.CommandInvalid, amqp.ResourceLocked)
}

// checkMayCopy finds out now, not at the first failed message, whether the user
// may publish. Only a refusal counts: a broker that blocks publishers needs its
// consumers to start.
func (b *broker) checkMayCopy() error {
	probe := rabbit.NewSender(b.dialer, probeTimeout)
	defer probe.Close(0)
	if err := probe.Probe(); errors.Is(err, rabbit.ErrRefused) {
		return fmt.Errorf("consumer: retrying and parking need write permission on amq.default: %w", err)
	}
	return nil
}
