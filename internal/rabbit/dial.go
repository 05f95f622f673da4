// Package rabbit is the AMQP code that the consumer, the publisher and dedupctl
// share: connections that can always be closed, confirmed sending, and the
// headers of retried and parked messages.
package rabbit

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/cenkalti/backoff/v5"
	amqp "github.com/rabbitmq/amqp091-go"
)

const (
	dialTimeout  = 10 * time.Second
	closeTimeout = 3 * time.Second
	// maxFrameSize is offered so that the broker's frame_max decides. With amqp091's
	// offer of 128 KiB, a message that the broker took from another client could be
	// too large for us to receive, and would close the connection at each delivery.
	maxFrameSize = 128 << 20
)

// Endpoint says where the broker is, and how to log in.
type Endpoint struct {
	// URL is the broker's address, and URLs are more nodes of the same cluster.
	URL  string
	URLs []string
	// TLS is used for amqps:// addresses.
	TLS *tls.Config
	// Credentials, if set, is called at every Dial, and overrides the user and
	// password of the URLs. Dials may overlap, and so may its calls.
	Credentials func(ctx context.Context) (user, password string, err error)
	// Name is what the broker shows as connection_name. Default the program's name.
	Name string
}

// Dialer connects to the first of several brokers that answers.
type Dialer struct {
	urls        []string
	tls         *tls.Config
	credentials func(ctx context.Context) (user, password string, err error)
	name        string
	// next is the address to try first. Dialers made by Named share it, so that
	// only one of them waits for a node that is down.
	next *atomic.Uint32
}

// NewDialer checks the addresses. Its errors never quote them, as they hold passwords.
func NewDialer(endpoint Endpoint) (*Dialer, error) {
	urls := slices.Clone(endpoint.URLs)
	if endpoint.URL != "" {
		urls = slices.Insert(urls, 0, endpoint.URL)
	}
	if len(urls) == 0 {
		return nil, errors.New("a broker URL is required, such as amqp://user:password@localhost:5672/")
	}
	for i, url := range urls {
		uri, err := amqp.ParseURI(url)
		if err != nil || StrayAt(url) {
			return nil, fmt.Errorf("broker URL %d is not of the form amqp://user:password@host:port/vhost; percent-encode special characters in the password", i+1)
		}
		if endpoint.TLS != nil && uri.Scheme != "amqps" {
			return nil, fmt.Errorf("TLS is set, but broker URL %d does not start with amqps://", i+1)
		}
	}
	// The name travels in the handshake, where an oversized frame gets no explanation.
	if len(endpoint.Name) > MaxName {
		return nil, fmt.Errorf("the connection name has %d bytes, and the limit is %d", len(endpoint.Name), MaxName)
	}
	return &Dialer{
		urls: urls, tls: endpoint.TLS, credentials: endpoint.Credentials,
		name: cmp.Or(endpoint.Name, programName()), next: new(atomic.Uint32),
	}, nil
}

func programName() string {
	if len(os.Args) == 0 {
		return "watermill-dedup"
	}
	return filepath.Base(os.Args[0])
}

// Named returns a Dialer like d, whose connections have a space and suffix added
// to their name.
func (d *Dialer) Named(suffix string) *Dialer {
	named := *d
	named.name += " " + suffix
	return &named
}

// Vhost returns the virtual host of the first address.
func (d *Dialer) Vhost() string {
	uri, _ := amqp.ParseURI(d.urls[0]) // NewDialer has checked it.
	return uri.Vhost
}

// StrayAt reports whether url has an @ after its host, which means that part of
// a password would be taken for the host, and shown in errors.
func StrayAt(url string) bool {
	_, rest, _ := strings.Cut(url, "://")
	end := strings.IndexAny(rest, "/?#")
	return end >= 0 && strings.Contains(rest[end:], "@")
}

// Dial tries each address once, starting with the last that worked. If none
// works and one refused the login, the error wraps [ErrLoginRefused].
func (d *Dialer) Dial(ctx context.Context) (*Conn, error) {
	fetched, err := d.fetchLogin(ctx)
	if err != nil {
		return nil, fmt.Errorf("fetch the credentials for RabbitMQ: %w", err)
	}
	var refusals, failures []error
	first := int(d.next.Load())
	for n := range d.urls {
		i := (first + n) % len(d.urls)
		conn, err := d.dial(ctx, d.urls[i], fetched)
		if err == nil {
			d.next.Store(uint32(i))
			return conn, nil
		}
		d.next.Store(uint32((i + 1) % len(d.urls)))
		uri, _ := amqp.ParseURI(d.urls[i])
		err = fmt.Errorf("connect to RabbitMQ at %s:%d: %w", uri.Host, uri.Port, err)
		if errors.Is(err, ErrLoginRefused) {
			refusals = append(refusals, err)
		} else {
			failures = append(failures, err)
		}
		if ctx.Err() != nil {
			break
		}
	}
	// Refusals go first, as HasCode looks only at the first exception.
	return nil, errors.Join(slices.Concat(refusals, failures)...)
}

func (d *Dialer) dial(ctx context.Context, url string, fetched *login) (*Conn, error) {
	properties := amqp.NewConnectionProperties()
	properties.SetClientConnectionName(strings.ToValidUTF8(d.name, "?"))
	mechanisms, err := loginMechanisms(url, fetched, properties)
	if err != nil {
		return nil, err
	}

	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	c := &Conn{}
	stopAbort := func() bool { return false }
	c.Connection, err = amqp.DialConfig(url, amqp.Config{
		SASL:            mechanisms,
		Properties:      properties,
		FrameSize:       maxFrameSize,
		TLSClientConfig: d.tls.Clone(),
		Dial: func(network, addr string) (net.Conn, error) {
			raw, err := new(net.Dialer).DialContext(ctx, network, addr)
			if err != nil {
				return nil, err
			}
			c.socket = newSocket(raw)
			stopAbort = context.AfterFunc(ctx, c.Abort)
			return c.socket, nil
		},
	})
	if !stopAbort() && c.socket != nil {
		err = fmt.Errorf("no answer: %w", ctx.Err())
	}
	if err != nil {
		if c.socket != nil {
			c.Abort()
		}
		return nil, explainHandshake(err)
	}
	c.frameSize = c.Config.FrameSize
	go c.watchBlocked(c.NotifyBlocked(make(chan amqp.Blocking, 4)))
	return c, nil
}

// Conn is a connection on which no write blocks, and whose socket can be closed
// to end any call that waits for the broker.
type Conn struct {
	*amqp.Connection
	socket    *socket
	frameSize int
	blocked   atomic.Pointer[amqp.Blocking]
}

func (c *Conn) watchBlocked(changes <-chan amqp.Blocking) {
	for change := range changes {
		c.blocked.Store(&change)
	}
}

// FrameSize returns the frame_max that was negotiated.
func (c *Conn) FrameSize() int { return c.frameSize }

// ReceiveOnly makes large bodies cheaper to receive. Nothing may be published on c
// afterwards, and no consumer may have been started before.
//
// amqp091 makes room for at most Config.FrameSize bytes of a body, and then grows it
// by copying, which triples what a megabyte allocates. After the handshake that
// setting has one other use, which is to split the bodies that are published.
func (c *Conn) ReceiveOnly() { c.Config.FrameSize = maxFrameSize }

// Abort closes the socket.
func (c *Conn) Abort() { _ = c.socket.Close() }

// Shut takes any last steps and closes the connection, politely if the broker
// answers soon.
func (c *Conn) Shut(steps ...func()) {
	defer c.Abort()
	defer time.AfterFunc(closeTimeout, c.Abort).Stop()
	for _, step := range steps {
		step()
	}
	_ = c.Close()
}

// CloseChannel closes ch, or the whole connection if the broker does not answer soon.
func (c *Conn) CloseChannel(ch *amqp.Channel) {
	defer time.AfterFunc(closeTimeout, c.Abort).Stop()
	_ = ch.Close()
}

// WithChannel runs fn on a channel of its own, which a refusal by the broker
// may close. If ctx ends first, the connection is aborted.
func (c *Conn) WithChannel(ctx context.Context, fn func(*amqp.Channel) error) error {
	defer context.AfterFunc(ctx, c.Abort)()
	ch, err := c.Channel()
	if err != nil {
		return err
	}
	defer ch.Close()
	return fn(ch)
}

// HasCode reports whether err is an AMQP exception with one of codes.
func HasCode(err error, codes ...int) bool {
	var exception *amqp.Error
	return errors.As(err, &exception) && slices.Contains(codes, exception.Code)
}

// NewBackOff spaces tries at reaching the broker.
func NewBackOff() *backoff.ExponentialBackOff {
	return &backoff.ExponentialBackOff{
		InitialInterval: 50 * time.Millisecond, RandomizationFactor: 0.3, Multiplier: 2, MaxInterval: 2 * time.Second,
	}
}
