package main

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/watermilldedup/watermill-dedup/internal/outboxdb"
	"github.com/watermilldedup/watermill-dedup/internal/sqldb"
)

type outboxCommand struct {
	List    outboxList    `cmd:"" default:"withargs" help:"Show each topic's backlog, its next event, and why that failed."`
	Discard outboxDiscard `cmd:"" help:"Delete an event that can never be published, so that those behind it can leave."`
}

func (a *app) withOutbox(fn func(*outboxdb.Tables) error) error {
	server, err := a.openStore()
	if err != nil {
		return err
	}
	defer server.Close()
	db, ok := server.(*sqlBackend)
	if !ok {
		return exit(exitUsage, "the outbox is in the service's SQL database; give that as --store")
	}
	ctx, cancel := context.WithTimeout(a.ctx, serverTimeout)
	defer cancel()
	box, err := outboxdb.Open(ctx, db.DB, sqldb.Options{Dialect: string(db.dialect), Names: db.names, NoCreate: true})
	if errors.Is(err, sqldb.ErrNoSchema) {
		return fmt.Errorf("the database has no table %s; check --store, --schema and --table-prefix", db.names.Bare("outbox"))
	} else if err != nil {
		return err
	}
	defer box.Close()
	return fn(box)
}

type outboxList struct {
	Limit int `default:"100" help:"Show at most this many topics, those with the oldest events first."`
}

type topicBacklog struct {
	Topic         string  `json:"topic"`
	Events        int64   `json:"events"`
	OldestSeconds float64 `json:"oldest_seconds"`
	NextID        string  `json:"next_id"`
	Failures      int64   `json:"failures"`
	Reason        string  `json:"reason"`
}

func (c *outboxList) Run(a *app) error {
	if c.Limit < 1 || c.Limit > 1_000_000 {
		return exit(exitUsage, "--limit must be from 1 to 1000000")
	}
	return a.withOutbox(func(box *outboxdb.Tables) error {
		topics, err := box.Topics(a.ctx, c.Limit+1)
		if err != nil {
			return err
		}
		if len(topics) > c.Limit {
			topics = topics[:c.Limit]
			fmt.Fprintln(a.log, "dedupctl: more topics have events; raise --limit to see them")
		}
		all, rows := []topicBacklog{}, [][]string{{"TOPIC", "EVENTS", "OLDEST", "NEXT ID", "FAILURES", "REASON"}}
		for _, t := range topics {
			all = append(all, topicBacklog{t.Topic, t.Events, t.Age.Seconds(), t.FirstID, t.Failures, t.Reason})
			rows = append(rows, []string{t.Topic, fmt.Sprint(t.Events), t.Age.Round(time.Second).String(), t.FirstID, fmt.Sprint(t.Failures), shorten(t.Reason, 200)})
		}
		return a.print(all, rows...)
	})
}

type outboxDiscard struct {
	Topic string `arg:"" help:"The event's topic."`
	ID    string `arg:"" help:"The event's ID. Of several events with that ID, the oldest is discarded."`
	Yes   bool   `help:"Confirm that the event is to be lost for good."`
}

func (c *outboxDiscard) Run(a *app) error {
	if !c.Yes {
		return exit(exitUsage, "a discarded event is never published, and cannot be brought back; add --yes")
	}
	return a.withOutbox(func(box *outboxdb.Tables) error {
		found, err := box.Discard(a.ctx, c.Topic, c.ID)
		if err != nil {
			return err
		}
		if err := a.print(map[string]bool{"discarded": found}, []string{"discarded", strconv.FormatBool(found)}); err != nil || found {
			return err
		}
		return exit(exitNo, "")
	})
}
