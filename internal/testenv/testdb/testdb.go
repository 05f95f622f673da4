// Package testdb starts real SQL databases for tests, benchmarks and examples.
package testdb

import (
	"database/sql"
	"fmt"
	"os"
	"os/user"
	"path/filepath"
	"strconv"
	"sync/atomic"
	"syscall"
	"time"

	_ "github.com/go-sql-driver/mysql" // drivers
	_ "github.com/jackc/pgx/v5/stdlib"
	_ "modernc.org/sqlite"

	"github.com/watermilldedup/watermill-dedup/dedup/sqlstore"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

// Server is a database server, or for SQLite just a folder.
type Server struct {
	*testenv.Process
	Dialect sqlstore.Dialect
	Addr    string
}

// databases numbers the databases of all servers, as a pooler shares its server's.
var databases atomic.Int64

// The servers that a package's tests share, started on first use.
var (
	Postgres = testenv.Shared(StartPostgres)
	MariaDB  = testenv.Shared(StartMariaDB)
	MySQL    = testenv.Shared(StartMySQL)
	SQLite   = testenv.Shared(func(t testenv.TB) *Server { return &Server{Dialect: sqlstore.SQLite, Addr: testenv.Dir(t)} })
)

func must(t testenv.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("testdb: %v", err)
	}
}

func (s *Server) start(t testenv.TB, setUp, server *testenv.Process) *Server {
	if setUp != nil && testenv.Run(t, setUp).Wait(3*time.Minute) != 0 {
		t.Fatalf("testdb: %s failed:\n%s", setUp.Path, setUp.Output())
	}
	server.Ready = s.admin("SELECT 1")
	s.Process = testenv.Run(t, server)
	return s
}

func (s *Server) admin(statement string) func() error {
	return func() error {
		d := Database{Dialect: s.Dialect, Addr: s.Addr, Name: map[sqlstore.Dialect]string{sqlstore.Postgres: "postgres"}[s.Dialect]}
		db, err := sql.Open(d.Driver(), d.DSN())
		if err == nil {
			defer db.Close()
			_, err = db.Exec(statement)
		}
		return err
	}
}

// StartPostgres starts PostgreSQL with its default, durable settings.
func StartPostgres(t testenv.TB) *Server {
	s, dir := &Server{Dialect: sqlstore.Postgres, Addr: testenv.Addr(t)}, testenv.Dir(t)
	program, err := filepath.EvalSymlinks(testenv.Tool(t, "postgres"))
	must(t, err)
	owner := unprivileged(t, dir)
	s.start(t,
		&testenv.Process{Path: filepath.Join(filepath.Dir(program), "initdb"), User: owner, Args: []string{"-D", dir, "-U", "root", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync"}},
		&testenv.Process{Path: program, User: owner, Args: []string{"-D", dir, "-h", "127.0.0.1", "-p", testenv.Port(s.Addr), "-k", "", "-N", "400"}})
	t.Cleanup(s.Crash)
	return s
}

// unprivileged returns the user for a server that refuses to run as root, and
// gives it dir. It returns nil if this process is not root's.
func unprivileged(t testenv.TB, dir string) *syscall.Credential {
	if os.Getuid() != 0 {
		return nil
	}
	nobody, err := user.Lookup("nobody")
	must(t, err)
	uid, _ := strconv.Atoi(nobody.Uid)
	gid, _ := strconv.Atoi(nobody.Gid)
	must(t, os.Chown(dir, uid, gid))
	return &syscall.Credential{Uid: uint32(uid), Gid: uint32(gid)}
}

// Crash ends the server at once, with no checkpoint.
func (s *Server) Crash() {
	if s.Dialect != sqlstore.Postgres {
		s.Kill()
		return
	}
	s.Signal(syscall.SIGQUIT) // unlike kill -9, this ends its backends and frees its shared memory
	<-s.Exited()
}

// StartMariaDB starts MariaDB with its default, durable settings.
func StartMariaDB(t testenv.TB) *Server {
	s, args := newMySQL(t)
	s.start(t, nil, &testenv.Process{Path: testenv.Tool(t, "mariadbd"), Args: append(args, "--skip-grant-tables")})
	s.Stop() // its new files cannot survive a crash until it has shut down once
	s.Start()
	return s
}

// StartMySQL starts MySQL with its default settings, but no binary log.
func StartMySQL(t testenv.TB) *Server {
	s, args := newMySQL(t)
	program := testenv.Tool(t, "mysqld")
	args = append(args, "--skip-log-bin", "--performance-schema=off")
	return s.start(t,
		&testenv.Process{Path: program, Args: append([]string{args[0], "--initialize-insecure"}, args[1:]...)},
		&testenv.Process{Path: program, Args: append(args, "--mysqlx=off")})
}

func newMySQL(t testenv.TB) (*Server, []string) {
	s, dir := &Server{Dialect: sqlstore.MySQL, Addr: testenv.Addr(t)}, testenv.Dir(t)
	me, err := user.Current()
	must(t, err)
	return s, []string{
		"--no-defaults", "--datadir=" + dir, "--user=" + me.Username, "--socket=" + dir + "/socket", "--tmpdir=" + testenv.Dir(t),
		"--bind-address=127.0.0.1", "--port=" + testenv.Port(s.Addr), "--max-connections=400",
	}
}

// Database is an empty database on a server.
type Database struct {
	Dialect sqlstore.Dialect
	Addr    string
	Name    string
	// Params are the driver's settings, as in a URL's query.
	Params string
}

// Create creates a database.
func (s *Server) Create(t testenv.TB) Database {
	d := Database{Dialect: s.Dialect, Addr: s.Addr, Name: fmt.Sprint("db", databases.Add(1))}
	if s.Dialect != sqlstore.SQLite {
		must(t, s.admin("CREATE DATABASE "+d.Name)())
	}
	return d
}

// Driver returns the name of the database's driver.
func (d Database) Driver() string {
	if d.Dialect == sqlstore.Postgres {
		return "pgx"
	}
	return string(d.Dialect)
}

// DSN returns what its driver needs to reach the database.
func (d Database) DSN() string {
	switch d.Dialect {
	case sqlstore.Postgres:
		return fmt.Sprintf("postgres://root@%s/%s?sslmode=disable&%s", d.Addr, d.Name, d.Params)
	case sqlstore.MySQL:
		return fmt.Sprintf("root@tcp(%s)/%s?%s", d.Addr, d.Name, d.Params)
	default:
		return fmt.Sprintf("%s/%s.db?%s", d.Addr, d.Name, d.Params)
	}
}

// Open returns a pool of conns connections that is closed when t ends.
func (d Database) Open(t testenv.TB, conns int) *sql.DB {
	db, err := sql.Open(d.Driver(), d.DSN())
	must(t, err)
	db.SetMaxOpenConns(conns)
	db.SetMaxIdleConns(conns)
	t.Cleanup(func() { _ = db.Close() })
	return db
}

// Exec runs statements, and fails t if one fails.
func Exec(t testenv.TB, db *sql.DB, statements ...string) {
	t.Helper()
	for _, statement := range statements {
		_, err := db.Exec(statement)
		must(t, err)
	}
}

// Count runs a query for one number.
func Count(t testenv.TB, db *sql.DB, query string) (n int) {
	t.Helper()
	must(t, db.QueryRow(query).Scan(&n))
	return n
}

// Variant is a database with settings that change its behaviour.
type Variant struct {
	Server func() *Server
	Params string
	Conns  int
}

// Create creates a database of the variant, and opens it.
func (v Variant) Create(t testenv.TB) (Database, *sql.DB) {
	d := v.Server().Create(t)
	d.Params = v.Params
	return d, d.Open(t, v.Conns)
}

// Plain is each database with default settings.
var Plain = map[string]Variant{
	"PostgreSQL": {Postgres, "", 8}, "MariaDB": {MariaDB, "", 8}, "MySQL": {MySQL, "", 8}, "SQLite": {SQLite, "", 8},
}

// Unusual is each database with the settings that SQL code tends to get wrong.
var Unusual = map[string]Variant{
	"PostgreSQL serializable":            {Postgres, "default_transaction_isolation=serializable", 8},
	"PostgreSQL one connection":          {Postgres, "default_query_exec_mode=simple_protocol", 1},
	"MariaDB serializable, found rows":   {MariaDB, "tx_isolation='SERIALIZABLE'&clientFoundRows=true", 8},
	"MariaDB one connection, found rows": {MariaDB, "clientFoundRows=true&time_zone='%2B05:00'", 1},
	"MariaDB, autocommit off":            {MariaDB, "autocommit=0", 8},
	"MySQL serializable":                 {MySQL, "transaction_isolation='SERIALIZABLE'", 8},
	"MySQL found rows":                   {MySQL, "clientFoundRows=true&sql_mode='NO_BACKSLASH_ESCAPES,ANSI_QUOTES'", 8},
	"SQLite WAL":                         {SQLite, "_pragma=busy_timeout(5000)&_pragma=journal_mode(WAL)", 8},
	"SQLite one connection":              {SQLite, "", 1},
}
