package testdb

import (
	"fmt"
	"os"
	"path/filepath"

	"github.com/watermilldedup/watermill-dedup/dedup/sqlstore"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

// PgBouncer is a shared pooler in front of [Postgres], started on first use.
var PgBouncer = testenv.Shared(func(t testenv.TB) *Server { return StartPgBouncer(t, Postgres()) })

// Pooled is PostgreSQL behind PgBouncer, with pgx set to prepare no statements.
var Pooled = map[string]Variant{"PgBouncer": {PgBouncer, "default_query_exec_mode=exec", 8}}

// It takes a server's connections in turn, so that code which relies on a session fails soon.
const pgBouncerConfig = `[databases]
* = host=127.0.0.1 port=%s user=root

[pgbouncer]
listen_addr = 127.0.0.1
listen_port = %s
unix_socket_dir =
auth_type = any
pool_mode = transaction
server_round_robin = 1
default_pool_size = 4
max_client_conn = 400
`

// StartPgBouncer starts PgBouncer in transaction mode, in front of every database of postgres.
func StartPgBouncer(t testenv.TB, postgres *Server) *Server {
	s, dir := &Server{Dialect: sqlstore.Postgres, Addr: testenv.Addr(t)}, testenv.Dir(t)
	config := filepath.Join(dir, "pgbouncer.ini")
	must(t, os.WriteFile(config, fmt.Appendf(nil, pgBouncerConfig, testenv.Port(postgres.Addr), testenv.Port(s.Addr)), 0o644))
	return s.start(t, nil, &testenv.Process{Path: testenv.Tool(t, "pgbouncer"), User: unprivileged(t, dir), Args: []string{config}})
}
