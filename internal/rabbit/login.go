package rabbit

import (
	"context"
	"fmt"
	"runtime"
	"strings"

	amqp "github.com/rabbitmq/amqp091-go"
)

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
// user if there is one.
func loginMechanisms(url string, fetched *login) ([]amqp.Authentication, error) {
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
		switch strings.ToUpper(name) {
		case "PLAIN":
			mechanisms[i] = uri.PlainAuth()
		case "AMQPLAIN":
			mechanisms[i] = uri.AMQPlainAuth()
		case "EXTERNAL":
			mechanisms[i] = &amqp.ExternalAuth{}
		default:
			return nil, fmt.Errorf("the URL's auth_mechanism %q is not PLAIN, AMQPLAIN or EXTERNAL", name)
		}
	}
	return mechanisms, nil
}
