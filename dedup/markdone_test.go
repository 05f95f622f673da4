package dedup_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/memstore"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

func TestMarkDone(t *testing.T) {
	g, ctx := testenv.NewGuard(t, memstore.New(memstore.Config{}), dedup.Config{}), t.Context()
	require.NoError(t, g.MarkDone(ctx, "s", "marked", time.Hour))
	require.NoError(t, g.MarkDone(ctx, "s", "marked", time.Minute))
	status, err := g.Inspect(ctx, "s", "marked")
	require.NoError(t, err)
	assert.Equal(t, dedup.Done, status.State)
	assert.Greater(t, status.TTL, time.Minute)
	assert.Zero(t, g.Events.Count(dedup.Started, dedup.Handled))

	_, err = g.Do(ctx, dedup.Call{Scope: "s", Key: "running"}, func(context.Context) ([]byte, error) {
		return nil, g.MarkDone(ctx, "s", "running", 0)
	})
	require.ErrorIs(t, err, dedup.ErrBusy)
}
