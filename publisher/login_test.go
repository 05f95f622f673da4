package publisher_test

import (
	"context"
	"sync/atomic"
	"testing"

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
