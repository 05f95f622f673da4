package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strconv"
	"time"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/deduphttp"
	"github.com/watermilldedup/watermill-dedup/dedup/inbox"
	"github.com/watermilldedup/watermill-dedup/internal/sqldb"
)

// serverTimeout bounds one question to a server.
const serverTimeout = 15 * time.Second

var quiet = slog.New(slog.DiscardHandler)

type keyName struct {
	Namespace string `arg:"" help:"The service's namespace."`
	Scope     string `arg:"" help:"The queue or handler name; \"\" for none."`
	Key       string `arg:"" help:"The key: by default the message ID."`
	Inbox     bool   `help:"Use the inbox's marker in place of the Guard's record."`
	Caller    string `group:"For an Idempotency-Key" and:"http" help:"The request's caller."`
	Path      string `group:"For an Idempotency-Key" and:"http" help:"The request's path."`
	Method    string `group:"For an Idempotency-Key" default:"POST" help:"The request's method."`
}

// keys is the Guard's records or the inbox's markers.
type keys interface {
	Inspect(ctx context.Context, scope, key string) (dedup.Status, error)
	Forget(ctx context.Context, scope, key string, force bool) (bool, error)
}

// with calls fn with the records that k is among.
func (k *keyName) with(a *app, fn func(context.Context, keys) error) error {
	if k.Caller != "" {
		k.Key = deduphttp.RecordKey(k.Caller, k.Method, k.Path, k.Key)
	}
	if err := (dedup.ID{Namespace: k.Namespace, Scope: k.Scope, Key: k.Key}).Validate(); err != nil {
		return exit(exitUsage, "%v", err)
	}
	server, err := a.openStore()
	if err != nil {
		return err
	}
	defer server.Close()
	ctx, cancel := context.WithTimeout(a.ctx, serverTimeout)
	defer cancel()

	if k.Inbox {
		db, ok := server.(*sqlBackend)
		if !ok {
			return exit(exitUsage, "--inbox needs an SQL database as --store")
		}
		in, err := inbox.New(ctx, db.DB, inbox.Config{Namespace: k.Namespace, Dialect: db.dialect, Schema: a.Schema, TablePrefix: a.TablePrefix, NoCreate: true, PurgeInterval: -1})
		if err != nil {
			return err
		}
		defer in.Close()
		return fn(ctx, markers{in})
	}
	store, err := server.records(ctx)
	if errors.Is(err, sqldb.ErrNoSchema) {
		return fmt.Errorf("the database has no table %srecords; check --schema and --table-prefix, or for an inbox's markers add --inbox", a.TablePrefix)
	} else if err != nil {
		return err
	}
	guard, err := dedup.New(store, dedup.Config{Namespace: k.Namespace, Logger: quiet})
	if err != nil {
		return exit(exitUsage, "%v", err)
	}
	defer guard.Close()
	return fn(ctx, guard)
}

type keyShow struct{ keyName }

func (c *keyShow) Run(a *app) error {
	return c.with(a, func(ctx context.Context, keys keys) error {
		status, err := keys.Inspect(ctx, c.Scope, c.Key)
		if err != nil {
			return err
		}
		rows := [][]string{{"state", status.State.String()}}
		if status.State != dedup.Absent {
			rows = append(rows, []string{"time left", status.TTL.Round(time.Second).String()},
				[]string{"result", fmt.Sprintf("%d bytes (%d stored)", len(status.Result), status.Size)})
		}
		if status.Unpublished {
			rows = append(rows, []string{"outputs", "stored, and not yet acknowledged"})
		}
		err = a.print(struct {
			State       string  `json:"state"`
			SecondsLeft float64 `json:"seconds_left"`
			ResultBytes int     `json:"result_bytes"`
			StoredBytes int     `json:"stored_bytes"`
			Unpublished bool    `json:"unpublished_outputs"`
		}{status.State.String(), status.TTL.Seconds(), len(status.Result), status.Size, status.Unpublished}, rows...)
		if err == nil && status.State == dedup.Absent {
			return exit(exitNo, "")
		}
		return err
	})
}

type keyForget struct {
	keyName
	Force bool `help:"Forget a live claim too. Its handler may then run beside the next."`
}

func (c *keyForget) Run(a *app) error {
	return c.with(a, func(ctx context.Context, keys keys) error {
		found, err := keys.Forget(ctx, c.Scope, c.Key, c.Force)
		if errors.Is(err, dedup.ErrBusy) {
			return exit(exitRefused, "a handler holds this key; wait for it, or add --force")
		} else if err != nil {
			return err
		}
		if err := a.print(map[string]bool{"forgotten": found}, []string{"forgotten", strconv.FormatBool(found)}); err != nil || found {
			return err
		}
		return exit(exitNo, "")
	})
}

// markers is an inbox. It has no live claims, so there is nothing to force.
type markers struct{ *inbox.Inbox }

func (m markers) Forget(ctx context.Context, scope, key string, _ bool) (bool, error) {
	return m.Inbox.Forget(ctx, scope, key)
}
