package main

import (
	"context"
	"strings"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
)

// backend is the server behind --store.
type backend interface {
	// records returns the Guard's store.
	records(ctx context.Context) (dedup.Store, error)
	// scan counts every live record, a page at a time. It may call visit from
	// several goroutines.
	scan(ctx context.Context, visit func(scopeStats)) error
	// check examines the server for doctor.
	check(ctx context.Context, r *report)
	Close() error
}

// errBadURL quotes nothing, as a URL holds a password.
var errBadURL = exit(exitUsage, "--store is not a valid URL for its kind of store; percent-encode special characters in the password")

func (a *app) openStore() (backend, error) {
	scheme, rest, _ := strings.Cut(a.Store, ":")
	if scheme != "sqlite" && rabbit.StrayAt(a.Store) {
		return nil, errBadURL
	}
	switch base, topology, _ := strings.Cut(scheme, "+"); base {
	case "":
		return nil, exit(exitUsage, "this command needs --store or DEDUP_STORE")
	case "redis", "rediss":
		return openRedis(base+":"+rest, topology, a.Prefix)
	case "postgres", "postgresql":
		return a.withNames(openPostgres(a.Store))
	case "mysql", "mariadb":
		return a.withNames(openMySQL(a.Store))
	case "sqlite":
		return a.withNames(openSQLite(strings.TrimPrefix(rest, "//")))
	}
	return nil, exit(exitUsage, "--store must start with redis://, rediss://, redis+sentinel://, redis+cluster://, postgres://, mysql:// or sqlite:")
}
