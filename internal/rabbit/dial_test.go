package rabbit_test

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// smallFrame is the least frame_max that RabbitMQ 4.1 and later allow.
const smallFrame = 8192

var broker = testenv.Shared(func(t testenv.TB) *testenv.RabbitMQ {
	return testenv.StartRabbitMQWith(t, "frame_max = 8192\n")
})

func newDialer(t *testing.T, endpoint rabbit.Endpoint) *rabbit.Dialer {
	dialer, err := rabbit.NewDialer(endpoint)
	require.NoError(t, err)
	return dialer
}

// dial connects for the length of the test.
func dial(t *testing.T, dialer *rabbit.Dialer) error {
	conn, err := dialer.Dial(t.Context())
	if err == nil {
		t.Cleanup(func() { conn.Shut() })
	}
	return err
}

func TestBrokerShowsConnectionNames(t *testing.T) {
	billing := newDialer(t, rabbit.Endpoint{URL: broker().URL(), Name: "billing"})
	require.NoError(t, dial(t, billing.Named("copies")))
	require.NoError(t, dial(t, billing))
	require.NoError(t, dial(t, newDialer(t, rabbit.Endpoint{URL: broker().URL()})))
	shown := broker().Ctl("list_connections", "client_properties")
	for _, name := range []string{"billing copies", "billing", filepath.Base(os.Args[0])} {
		assert.Contains(t, shown, `{"connection_name","`+name+`"}`)
	}

	_, err := rabbit.NewDialer(rabbit.Endpoint{URL: broker().URL(), Name: strings.Repeat("n", 256)})
	require.ErrorContains(t, err, "connection name has 256 bytes")
}

func TestVhost(t *testing.T) {
	for path, want := range map[string]string{"": "/", "/": "/", "/%2F": "/", "/shop": "shop"} {
		assert.Equal(t, want, newDialer(t, rabbit.Endpoint{URLs: []string{"amqp://127.0.0.1" + path}}).Vhost())
	}
}

func TestCredentialsOverrideTheURLAtEveryDial(t *testing.T) {
	for _, query := range []string{"", "?auth_mechanism=amqplain"} {
		calls := 0
		dialer := newDialer(t, rabbit.Endpoint{
			URL: "amqp://nobody:wrong@" + broker().Addr + "/" + query,
			Credentials: func(context.Context) (string, string, error) {
				calls++
				return "guest", "guest", nil
			},
		})
		require.NoError(t, dial(t, dialer))
		require.NoError(t, dial(t, dialer.Named("other")))
		assert.Equal(t, 2, calls)
	}
}

func TestFaultyCredentialsFailTheDial(t *testing.T) {
	url := broker().URL()
	dialAfter := func(fault func() error) error {
		return dial(t, newDialer(t, rabbit.Endpoint{URL: url, Credentials: func(context.Context) (string, string, error) {
			return "guest", "guest", fault()
		}}))
	}

	sealed := errors.New("the vault is sealed")
	require.ErrorIs(t, dialAfter(func() error { return sealed }), sealed)

	err := dialAfter(func() error { panic("hunter2") })
	require.ErrorContains(t, err, "panic")
	assert.NotContains(t, err.Error(), "hunter2")

	start := time.Now()
	err = dialAfter(func() error {
		select {
		case <-t.Context().Done():
		case <-time.After(time.Minute):
		}
		return nil
	})
	require.ErrorIs(t, err, context.DeadlineExceeded)
	assert.Less(t, time.Since(start), 20*time.Second)
}
