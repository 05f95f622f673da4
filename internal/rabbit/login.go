package rabbit

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"strings"

	amqp "github.com/rabbitmq/amqp091-go"
)

// ErrLoginRefused means that the broker said no to the user, the password or the
// vhost. A broker that is down, or that hangs up without a word, does not give it.
var ErrLoginRefused = errors.New("the broker refused the login (the username or password, or the vhost)")

// login is a user and a password that Endpoint.Credentials gave.
type login struct{ user, password string }

// fetchLogin calls Endpoint.Credentials, and returns nil if there is none. The
// call has a goroutine of its own, which is left behind if it ignores its context.
func (d *Dialer) fetchLogin(ctx context.Context) (*login, error) {
	if d.credentials == nil {
		return nil, nil
	}
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()

	var fetched login
	done := make(chan error, 1)
	go func() {
		var err error
		defer func() {
			if value := recover(); value != nil {
				err = credentialsPanic(value)
			}
			done <- err
		}()
		fetched.user, fetched.password, err = d.credentials(ctx)
	}()
	select {
	case err := <-done:
		if err != nil {
			return nil, err
		}
		return &fetched, nil
	case <-ctx.Done():
		return nil, fmt.Errorf("no answer: %w", ctx.Err())
	}
}

// credentialsPanic quotes only the runtime's own panics, as any other value may
// hold the password.
func credentialsPanic(value any) error {
	if fault, ok := value.(runtime.Error); ok {
		return fmt.Errorf("panic: %w", fault)
	}
	return fmt.Errorf("panic with a value of type %T, which is not shown as it may hold a password", value)
}

// loginMechanisms returns the ways to log in that url allows, as the fetched
// user if there is one. The properties are those that the handshake will send.
func loginMechanisms(url string, fetched *login, properties amqp.Table) ([]amqp.Authentication, error) {
	uri, _ := amqp.ParseURI(url) // NewDialer has checked it.
	if fetched != nil {
		uri.Username = fetched.user
		uri.Password = fetched.password
	}
	names := uri.AuthMechanism
	if len(names) == 0 {
		names = []string{"PLAIN"}
	}
	mechanisms := make([]amqp.Authentication, len(names))
	for i, name := range names {
		var mechanism amqp.Authentication
		switch strings.ToUpper(name) {
		case "PLAIN":
			mechanism = uri.PlainAuth()
		case "AMQPLAIN":
			mechanism = uri.AMQPlainAuth()
		case "EXTERNAL":
			mechanism = &amqp.ExternalAuth{}
		default:
			return nil, fmt.Errorf("the URL's auth_mechanism %q is not PLAIN, AMQPLAIN or EXTERNAL", name)
		}
		mechanisms[i] = explicitRefusal{Authentication: mechanism, properties: properties}
	}
	return mechanisms, nil
}

// explicitRefusal asks the broker to say so when it refuses a password. Otherwise
// RabbitMQ just hangs up, which cannot be told from a restart or a cut link.
//
// The request is the client capability authentication_failure_close. amqp091
// overwrites any capabilities that it is given, but it calls Response after that
// and before it sends them, so this is the one place where one can be added.
type explicitRefusal struct {
	amqp.Authentication
	properties amqp.Table
}

func (e explicitRefusal) Response() string {
	if capabilities, ok := e.properties["capabilities"].(amqp.Table); ok {
		capabilities["authentication_failure_close"] = true
	}
	return e.Authentication.Response()
}

// explainHandshake tells a refused login from the other ways for a handshake to fail.
func explainHandshake(err error) error {
	switch {
	case errors.Is(err, amqp.ErrCredentials), errors.Is(err, amqp.ErrVhost):
		// amqp091 guesses these when the link closes without a word. They are not
		// wrapped, as their code would pass for a refusal.
		return errors.New("the connection closed during the handshake")
	case HasCode(err, amqp.AccessRefused), refusesVhost(err):
		return fmt.Errorf("%w: %w", ErrLoginRefused, err)
	case HasCode(err, amqp.FrameError):
		return fmt.Errorf("it did not answer in AMQP, so check the port, and amqp:// or amqps://: %w", err)
	}
	return err
}

// refusesVhost reports whether the vhost is missing, or closed to the user. Only
// the text tells that from a connection limit, which has the same code but passes
// by itself.
func refusesVhost(err error) bool {
	var exception *amqp.Error
	if !errors.As(err, &exception) || exception.Code != amqp.NotAllowed {
		return false
	}
	return strings.Contains(exception.Reason, "vhost") && !strings.Contains(exception.Reason, "connection limit")
}
