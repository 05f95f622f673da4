package publisher_test

import (
	"bytes"
	"context"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	wamqp "github.com/ThreeDotsLabs/watermill-amqp/v2/pkg/amqp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/publisher"
)

// addUser makes a user with every right.
func addUser(t *testing.T, password string) string {
	user := testenv.Name(t)
	broker().Ctl("add_user", user, password)
	broker().Ctl("set_permissions", user, ".*", ".*", ".*")
	return user
}

func TestRotatedPasswordIsFetchedAtReconnect(t *testing.T) {
	const first, second = "hunter2", "p@ss/w:rd ?#%"
	user := addUser(t, first)
	var password atomic.Value
	password.Store(first)
	proxy := testenv.StartProxy(t, broker().Addr)
	p, queue := open(t, publisher.Config{
		URL: "amqp://" + proxy.Addr, ConnectionName: "checkout",
		Credentials: func(context.Context) (string, string, error) { return user, password.Load().(string), nil },
	})

	broker().Ctl("change_password", user, second)
	password.Store(second)
	proxy.Cut()
	require.NoError(t, p.Publish(queue, blank()))
	assert.Regexp(t, user+`\s.*"connection_name","checkout"`, broker().Ctl("list_connections", "user", "client_properties"))
}

func TestRefusedLoginWithNothingSent(t *testing.T) {
	user := addUser(t, "hunter2")
	topology := wamqp.NewDurablePubSubConfig("", nil)
	proxy := testenv.StartProxy(t, broker().Addr)
	config := publisher.Config{
		URL: "amqp://" + proxy.Addr, Timeout: 10 * time.Second, Topology: &topology, AllowUnroutable: true,
		Credentials: func(context.Context) (string, string, error) {
			time.Sleep(200 * time.Millisecond) // Calls that each fetched in turn would time out.
			return user, "hunter2", nil
		},
	}
	p, topic := open(t, config)
	proxy.Cut()
	broker().Ctl("change_password", user, "another")

	start := time.Now()
	errs := make([]error, 100)
	var wg sync.WaitGroup
	for i := range errs {
		wg.Go(func() { errs[i] = p.Publish(topic, blank()) })
	}
	wg.Wait()
	assert.Less(t, time.Since(start), config.Timeout/2)
	for _, err := range errs {
		require.ErrorIs(t, err, publisher.ErrLoginRefused)
		require.NotErrorIs(t, err, publisher.ErrUnconfirmed)
		require.NotContains(t, err.Error(), "hunter2")
	}
	_, err := publisher.New(config)
	require.ErrorIs(t, err, publisher.ErrLoginRefused)

	broker().Ctl("change_password", user, "hunter2")
	require.NoError(t, p.Publish(topic, blank()), "the exchange is still to be declared")
}

func TestRefusedLoginWithAMessageUnanswered(t *testing.T) {
	user := addUser(t, "hunter2")
	proxy := testenv.StartProxy(t, broker().Addr)
	p, queue := open(t, publisher.Config{URL: "amqp://" + user + ":hunter2@" + proxy.Addr, Timeout: 5 * time.Second})
	broker().Ctl("change_password", user, "another")
	proxy.LoseReply(func(request []byte) bool { return bytes.Contains(request, []byte("secret")) })

	err := p.Publish(queue, blank())
	require.ErrorIs(t, err, publisher.ErrUnconfirmed)
	require.ErrorIs(t, err, publisher.ErrLoginRefused)
	assert.Equal(t, 1, broker().Depth(t, queue))
}
