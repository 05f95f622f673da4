package faults

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/components/delay"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/dedup/outbox"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/internal/testenv/testdb"
	"github.com/watermilldedup/watermill-dedup/publisher"
)

func TestOutboxWaitsForAMissingQueueAndKeepsProperties(t *testing.T) {
	t.Parallel()
	d, db := testdb.Unusual["SQLite WAL"].Create(t)
	var log testenv.Log
	box, err := outbox.New(t.Context(), db, outbox.Config{Dialect: d.Dialect, Logger: log.Logger()})
	require.NoError(t, err)
	defer box.Close()
	to, err := publisher.New(publisher.Config{URL: broker().URL()})
	require.NoError(t, err)
	defer to.Close()
	missing, present := testenv.Name(t), testenv.Name(t)
	broker().DeleteAtEnd(t, missing)
	broker().DeleteAtEnd(t, present)
	broker().Declare(t, present, nil)

	event, due := message.NewMessage("", []byte("paid")), time.Now().Add(time.Hour).UTC()
	event.Metadata.Set("tenant", "\xff")
	event.SetContext(delay.WithContext(t.Context(), delay.Until(due)))
	require.NoError(t, publisher.SetProperties(event, publisher.Properties{Type: "OrderPaid", Priority: 200}))
	tx, err := db.Begin()
	require.NoError(t, err)
	require.NoError(t, box.Add(t.Context(), tx, missing, event))
	require.NoError(t, box.Add(t.Context(), tx, present, message.NewMessage("other", nil)))
	require.NoError(t, tx.Commit())

	ctx, stop := context.WithCancel(t.Context())
	stopped := make(chan error, 1)
	go func() { stopped <- box.Relay(ctx, to) }()
	testenv.AwaitCount(t, "reports", 2, func() int { return strings.Count(log.String(), publisher.ErrUnroutable.Error()) })
	assert.Equal(t, "other", broker().Take(t, present, 1)[0].MessageId)

	broker().Declare(t, missing, nil)
	got := broker().Take(t, missing, 1)[0]
	assert.Equal(t, event.UUID, got.MessageId)
	assert.Equal(t, "OrderPaid", got.Type)
	assert.EqualValues(t, 200, got.Priority)
	assert.Equal(t, "\xff", got.Headers["tenant"])
	assert.Equal(t, due.Format(time.RFC3339), got.Headers[delay.DelayedUntilKey])
	stop()
	require.NoError(t, <-stopped)
}
