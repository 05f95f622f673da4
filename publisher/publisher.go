// Package publisher is a Watermill publisher for RabbitMQ whose nil error means
// that the broker has the message: persistent, confirmed and routed. Every
// message has an ID, which stays the same on every retry.
package publisher

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"time"

	wamqp "github.com/ThreeDotsLabs/watermill-amqp/v2/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/google/uuid"
	lru "github.com/hashicorp/golang-lru/v2"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/delayed"
	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
	"github.com/watermilldedup/watermill-dedup/internal/stableid"
)

// Errors of [Publisher.Publish].
var (
	// ErrInvalid means that a message is past a limit. Nothing was sent.
	ErrInvalid = rabbit.ErrInvalid
	// ErrUnroutable means that no queue took a message.
	ErrUnroutable = rabbit.ErrUnroutable
	// ErrRefused means that the broker rejected a message: its exchange is
	// missing, its queue is full, or the user may not write there.
	ErrRefused = rabbit.ErrRefused
	// ErrPartlyRefused is an ErrRefused by one of an exchange's queues. The others
	// have the message, and get it once more each time that it is published again.
	ErrPartlyRefused = rabbit.ErrPartlyRefused
	// ErrUnconfirmed means that the broker may or may not have a message.
	// Publish it again: its ID is the same.
	ErrUnconfirmed = rabbit.ErrUnconfirmed
	// ErrLoginRefused means that the broker refused the user, the password or the
	// vhost. If a message was on its way when the last connection was lost, the
	// error is ErrUnconfirmed as well.
	ErrLoginRefused = rabbit.ErrLoginRefused
	// ErrClosed means that the Publisher has been closed.
	ErrClosed = rabbit.ErrClosed
)

const (
	closeGrace        = 5 * time.Second
	rememberExchanges = 1024
)

// Config sets up a [Publisher]. Only URL is required.
type Config struct {
	// URL is the broker's address, amqp:// or amqps://.
	URL string
	// URLs are more nodes of the same cluster, tried when one does not answer.
	URLs []string
	// TLS is used for amqps:// addresses. Default the system's roots.
	TLS *tls.Config
	// Credentials, if set, is called at every connect, and overrides the user and
	// password of the URLs. It has ten seconds. If it fails or panics, so does
	// that connect; its error is shown, so keep the password out of it.
	Credentials func(ctx context.Context) (user, password string, err error)
	// ConnectionName is what the broker shows as connection_name, in at most 255
	// bytes. Default the program's name.
	ConnectionName string

	// Exchange, if set, is an existing exchange to publish to; the topic is then
	// the routing key. By default the topic is a queue's name.
	Exchange string
	// Topology, instead, names and declares exchanges and routing keys as stock
	// watermill-amqp does with that config. Its other settings are ignored.
	Topology *wamqp.Config
	// AllowUnroutable accepts messages that no queue takes, for events that
	// nobody need listen to. By default they give [ErrUnroutable].
	AllowUnroutable bool

	// NewID makes the ID of a message that has none. Default UUIDv7.
	NewID func() string
	// Marshaler builds AMQP messages. The default writes the ID to Watermill's
	// header and to message_id, and metadata to headers. A message's [Properties]
	// are hidden from it, and override what it sets.
	Marshaler wamqp.Marshaler
	// MaxBody is the largest payload; match the broker's max_message_size.
	// Default 16 MiB.
	MaxBody int
	// Timeout bounds the wait for confirms, reconnecting included. In a large
	// call it applies to each 1,024 messages or 16 MiB. Default 30 s.
	Timeout time.Duration
	// Observer is told of confirms, returns and failures. Default none.
	Observer dedup.Observer
}

// Publisher is a message.Publisher. Share one: concurrent calls are confirmed together.
type Publisher struct {
	config   Config
	sender   *rabbit.Sender
	declared *lru.Cache[string, struct{}]
}

// New connects to the broker. From then on the Publisher reconnects by itself.
// It returns [ErrLoginRefused] if the broker does not let the user in.
func New(config Config) (*Publisher, error) {
	dialer, err := rabbit.NewDialer(rabbit.Endpoint{
		URL: config.URL, URLs: config.URLs, TLS: config.TLS, Credentials: config.Credentials, Name: config.ConnectionName,
	})
	err = cmp.Or(err, config.validate())
	if err != nil {
		return nil, fmt.Errorf("publisher: %w", err)
	}
	config.MaxBody = cmp.Or(config.MaxBody, 16<<20)
	config.Timeout = cmp.Or(config.Timeout, 30*time.Second)
	if config.NewID == nil {
		config.NewID = func() string { return uuid.Must(uuid.NewV7()).String() }
	}
	if config.Marshaler == nil {
		config.Marshaler = rabbit.Marshaler{}
	}

	p := &Publisher{config: config, sender: rabbit.NewSender(dialer, config.Timeout)}
	p.declared, _ = lru.New[string, struct{}](rememberExchanges)
	if err := p.sender.WithChannel(func(*amqp.Channel) error { return nil }); err != nil {
		p.sender.Close(0)
		return nil, fmt.Errorf("publisher: %w", err)
	}
	return p, nil
}

func (c Config) validate() error {
	switch t := c.Topology; {
	case c.MaxBody < 0 || c.Timeout < 0:
		return errors.New("Config.MaxBody and Config.Timeout must not be negative")
	case t != nil && c.Exchange != "":
		return errors.New("set Config.Exchange or Config.Topology, not both")
	case t != nil && (t.Exchange.GenerateName == nil || t.Publish.GenerateRoutingKey == nil || t.TopologyBuilder == nil):
		return errors.New("Config.Topology needs Exchange.GenerateName, Publish.GenerateRoutingKey and TopologyBuilder")
	}
	return nil
}

// StableID derives a message ID from a business key, such as
// StableID("order-paid", orderID), so that a producer which runs twice sends
// the same ID twice. The result is a UUID, and the same in every release.
func StableID(kind string, key ...string) string {
	return stableid.UUID(append([]string{kind}, key...)...)
}

// Publish returns nil once the broker has every message. A message with no UUID
// is given one first, and a delay in its context is written to its metadata.
// After an error, some of the messages may have arrived.
//
// The messages' contexts do not cancel it, as the router publishes outputs
// after their contexts may have ended; Config.Timeout bounds it.
//
// It returns [ErrInvalid], [ErrUnroutable], [ErrRefused], [ErrUnconfirmed],
// [ErrLoginRefused] or [ErrClosed].
func (p *Publisher) Publish(topic string, messages ...*message.Message) error {
	if len(messages) == 0 {
		return nil
	}
	start := time.Now()
	tally, err := p.publish(topic, messages)
	if err != nil {
		err = fmt.Errorf("publisher: topic %.80q: %w", topic, err)
	}
	if p.config.Observer != nil {
		p.report(messages, tally, time.Since(start), err)
	}
	return err
}

func (p *Publisher) publish(topic string, messages []*message.Message) (rabbit.Tally, error) {
	exchange, key := p.config.Exchange, topic
	if t := p.config.Topology; t != nil {
		exchange = t.Exchange.GenerateName(topic)
		key = t.Publish.GenerateRoutingKey(topic)
	}
	backing := make([]rabbit.Outgoing, len(messages))
	outgoing := make([]*rabbit.Outgoing, len(messages))
	for i, msg := range messages {
		backing[i] = rabbit.Outgoing{Exchange: exchange, Key: key, Optional: p.config.AllowUnroutable, SpareForHistory: true}
		outgoing[i] = &backing[i]
		if err := p.marshal(msg, outgoing[i]); err != nil {
			return rabbit.Tally{}, fmt.Errorf("message %d of %d: %w", i+1, len(messages), err)
		}
	}

	declareErr := p.declare(exchange)
	tally, err := p.sender.Send(outgoing...)
	if errors.Is(err, ErrUnroutable) {
		err = fmt.Errorf("%w; declare or bind its queue first (exchange %.80q, first routing key %.80q)", err, exchange, outgoing[0].Key)
	}
	if errors.Is(err, ErrRefused) {
		p.declared.Remove(exchange)
		err = errors.Join(err, declareErr)
	}
	return tally, err
}

func (p *Publisher) marshal(msg *message.Message, out *rabbit.Outgoing) error {
	if msg == nil {
		return fmt.Errorf("%w: it is nil", ErrInvalid)
	}
	if msg.UUID == "" {
		msg.UUID = p.config.NewID()
		if msg.UUID == "" {
			return fmt.Errorf("%w: Config.NewID returned an empty ID", ErrInvalid)
		}
	}
	delayed.Stamp(msg)
	if err := rabbit.MarshalWith(p.config.Marshaler.Marshal, msg, out); err != nil {
		return err
	}
	out.MessageId = cmp.Or(out.MessageId, msg.UUID)
	if out.Timestamp.IsZero() { // A consumer tells its lag from it.
		out.Timestamp = time.Now()
	}
	out.DeliveryMode = amqp.Persistent
	if len(out.Body) > p.config.MaxBody {
		return fmt.Errorf("%w: its payload has %d bytes, and Config.MaxBody is %d", ErrInvalid, len(out.Body), p.config.MaxBody)
	}
	return out.Validate()
}

// declare declares a Topology's exchange. A failure matters only if the publish
// is then refused: the exchange may exist already.
func (p *Publisher) declare(exchange string) error {
	t := p.config.Topology
	if t == nil || exchange == "" || p.declared.Contains(exchange) {
		return nil
	}
	return p.sender.WithChannel(func(ch *amqp.Channel) error {
		// It is remembered only here, so that a failed connect does not count as a try.
		defer p.declared.Add(exchange, struct{}{})
		return t.TopologyBuilder.ExchangeDeclare(ch, exchange, *t)
	})
}

func (p *Publisher) report(messages []*message.Message, tally rabbit.Tally, took time.Duration, err error) {
	ctx := context.Background()
	if messages[0] != nil {
		ctx = messages[0].Context()
	}
	for _, event := range [...]dedup.Event{
		{Outcome: dedup.Confirmed, Count: tally.Confirmed},
		{Outcome: dedup.Returned, Count: tally.Returned, Err: err},
		{Outcome: dedup.PublishFailed, Count: len(messages) - tally.Confirmed - tally.Returned, Err: err},
	} {
		event.Duration = took
		if event.Count > 0 {
			p.config.Observer(ctx, event)
		}
	}
}

// Close gives calls in progress five seconds, fails the rest, and disconnects.
func (p *Publisher) Close() error {
	p.sender.Close(closeGrace)
	return nil
}
