package rabbit_test

import (
	"bytes"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

func TestRefusedLoginIsNamed(t *testing.T) {
	addr := broker().Addr
	broker().Ctl("add_user", "rightless", "hunter2")
	for name, tc := range map[string]struct {
		url  string
		code int
	}{
		"wrong password":      {"amqp://guest:hunter2@" + addr, amqp.AccessRefused},
		"unknown user":        {"amqp://nobody:hunter2@" + addr, amqp.AccessRefused},
		"no shared mechanism": {broker().URL() + "?auth_mechanism=external", amqp.AccessRefused},
		"forbidden vhost":     {"amqp://rightless:hunter2@" + addr, amqp.NotAllowed},
		"missing vhost":       {broker().URL() + "missing", amqp.NotAllowed},
	} {
		t.Run(name, func(t *testing.T) {
			// The first node hangs up, and its error must not hide the refusal.
			down := testenv.StartProxy(t, addr)
			down.Down.Store(true)
			err := dial(t, newDialer(t, rabbit.Endpoint{URL: testenv.AMQPURL(down.Addr), URLs: []string{tc.url}}))
			require.ErrorIs(t, err, rabbit.ErrLoginRefused)
			assert.True(t, rabbit.HasCode(err, tc.code), err)
			assert.NotContains(t, err.Error(), "hunter2")
		})
	}
}

func TestLinkCutInTheHandshakeIsNoRefusal(t *testing.T) {
	for step, method := range map[string][]byte{"start-ok": {0, 10, 0, 11}, "open": {0, 10, 0, 40}} {
		t.Run(step, func(t *testing.T) {
			proxy := testenv.StartProxy(t, broker().Addr)
			proxy.LoseReply(func(request []byte) bool { return bytes.Contains(request, method) })
			err := dial(t, newDialer(t, rabbit.Endpoint{URL: testenv.AMQPURL(proxy.Addr)}))
			require.Error(t, err)
			assert.NotErrorIs(t, err, rabbit.ErrLoginRefused)
			assert.False(t, rabbit.HasCode(err, amqp.AccessRefused, amqp.NotAllowed), err)
		})
	}
}

func TestConnectionLimitIsNoRefusal(t *testing.T) {
	dialer := newDialer(t, rabbit.Endpoint{URL: broker().URL()})
	check := func(t *testing.T) {
		err := dial(t, dialer)
		require.ErrorContains(t, err, "limit")
		assert.NotErrorIs(t, err, rabbit.ErrLoginRefused)
	}
	t.Run("vhost", func(t *testing.T) {
		broker().Ctl("set_vhost_limits", `{"max-connections": 0}`)
		defer broker().Ctl("clear_vhost_limits")
		check(t)
	})
	t.Run("user", func(t *testing.T) {
		broker().Ctl("set_user_limits", "guest", `{"max-connections": 0}`)
		defer broker().Ctl("clear_user_limits", "guest", "all")
		check(t)
	})
}

func TestRestartingBrokerIsNoRefusal(t *testing.T) {
	dialer := newDialer(t, rabbit.Endpoint{URL: broker().URL()})
	var restarted atomic.Bool
	var wg sync.WaitGroup
	failures := map[string]int{}
	deadline := time.Now().Add(2 * time.Minute)
	wg.Go(func() {
		for !restarted.Load() && time.Now().Before(deadline) {
			time.Sleep(2 * time.Millisecond)
			conn, err := dialer.Dial(t.Context())
			if err == nil {
				conn.Shut()
				continue
			}
			failures[err.Error()]++
			assert.NotErrorIs(t, err, rabbit.ErrLoginRefused)
		}
	})
	broker().Ctl("stop_app")
	broker().Ctl("start_app")
	restarted.Store(true)
	wg.Wait()
	assert.NotEmpty(t, failures)
	t.Log(failures)
}
