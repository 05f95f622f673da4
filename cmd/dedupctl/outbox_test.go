package main

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/dedup/outbox"
	"github.com/watermilldedup/watermill-dedup/dedup/sqlstore"
	"github.com/watermilldedup/watermill-dedup/internal/relay"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/internal/testenv/testdb"
)

func TestOutboxIsShownAndMended(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, db *sql.DB) {
		d.Params = "" // An operator's URL says nothing of a pooler.
		c := withStore(t, map[sqlstore.Dialect]string{
			sqlstore.Postgres: d.DSN(), sqlstore.MySQL: "mysql://root@" + d.Addr + "/" + d.Name, sqlstore.SQLite: "sqlite:" + d.DSN(),
		}[d.Dialect])
		box, err := outbox.New(t.Context(), db, outbox.Config{Dialect: d.Dialect, TablePrefix: "shop_", Logger: slog.New(slog.DiscardHandler)})
		require.NoError(t, err)
		defer box.Close()
		assert.Contains(t, c.run(exitFailed, "outbox"), "--table-prefix")
		c.env = append(c.env, "DEDUP_TABLE_PREFIX=shop_")
		assert.Equal(t, "[]\n", c.run(0, "outbox", "--json"))
		assert.Contains(t, c.run(0, "doctor"), "schema of shop_outbox_leases")

		tx, err := db.Begin()
		require.NoError(t, err)
		for _, topic := range []string{"receipts", "a\x1b[2J"} {
			require.NoError(t, box.Add(t.Context(), tx, topic, message.NewMessage("bad", []byte("secret")), message.NewMessage("good", nil)))
		}
		require.NoError(t, tx.Commit())
		var published testenv.Ledger
		ctx, stop := context.WithCancel(t.Context())
		stopped := make(chan error)
		go func() {
			stopped <- box.Relay(ctx, relay.PublishFunc(func(topic string, events ...*message.Message) error {
				if events[0].UUID == "bad" {
					return errors.New("too \xff\x00large" + strings.Repeat("!", 2000))
				}
				published.Add(topic + " " + events[0].UUID)
				return nil
			}))
		}()

		var topics []topicBacklog
		testenv.Await(t, time.Minute, "a failure", func() error {
			c.json(&topics, "outbox")
			if topics[0].Failures == 0 {
				return fmt.Errorf("the backlog is %+v", topics)
			}
			return nil
		})
		require.Len(t, topics, 2)
		assert.Regexp(t, `receipts +2 +\w+ +bad +[1-9]\d* +too .*large!`, c.run(0, "outbox"))
		assert.NotRegexp(t, "\x1b|secret", c.run(0, "outbox", "list"))
		assert.Contains(t, c.run(0, "outbox", "--limit", "1"), "more topics")

		assert.Contains(t, c.run(exitUsage, "outbox", "discard", "receipts", "bad"), "--yes")
		c.run(exitNo, "outbox", "discard", "receipts", "BAD", "--yes")
		c.run(0, "outbox", "discard", "receipts", "bad", "--yes")
		published.AwaitKeys(t, 1)
		stop()
		require.NoError(t, <-stopped)
		assert.Equal(t, map[string]int{"receipts good": 1}, published.Counts())
		c.json(&topics, "outbox")
		require.Len(t, topics, 1)
		assert.EqualValues(t, 2, topics[0].Events, "the other topic's event of that ID is kept")
	}, testdb.Plain, testdb.Pooled)
}
