// Package shop runs the payments example on private servers.
package shop

import (
	"database/sql"
	"fmt"

	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/internal/testenv/testdb"
)

// Secret is what the shop and the provider share.
const Secret = "local"

// Shop is the example's processes and servers.
type Shop struct {
	URLs     []string // one for each instance
	Provider string
	DB       *sql.DB
	Redis    *testenv.Redis
}

// Start starts the provider, and an instance of the shop on each of addrs.
func Start(t testenv.TB, broker *testenv.RabbitMQ, postgres *testdb.Server, addrs ...string) *Shop {
	program, database, provider := testenv.Build(t, "./examples/payments"), postgres.Create(t), testenv.Addr(t)
	s := &Shop{Provider: "http://" + provider, DB: database.Open(t, 4), Redis: testenv.StartRedis(t)}
	run := func(addr string, args ...string) {
		testenv.Run(t, &testenv.Process{
			Path: program, Args: append(args, "-listen", addr), Env: []string{"PROVIDER_SECRET=" + Secret}, Ready: testenv.Listening(addr),
		})
	}
	run(provider, "-provider-only", "-callback", "http://"+addrs[0]+"/callbacks/payment")
	for i, addr := range addrs {
		run(addr, "-node", fmt.Sprint(i), "-postgres", database.DSN(), "-redis", s.Redis.Addr, "-amqp", broker.URL(), "-provider", s.Provider)
		s.URLs = append(s.URLs, "http://"+addr)
	}
	return s
}
