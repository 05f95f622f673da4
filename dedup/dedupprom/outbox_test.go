package dedupprom_test

import (
	"database/sql"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	_ "modernc.org/sqlite"

	"github.com/watermilldedup/watermill-dedup/dedup/dedupprom"
	"github.com/watermilldedup/watermill-dedup/dedup/outbox"
	"github.com/watermilldedup/watermill-dedup/dedup/sqlstore"
)

func TestOutboxBacklog(t *testing.T) {
	db, err := sql.Open("sqlite", t.TempDir()+"/shop.db")
	require.NoError(t, err)
	box, err := outbox.New(t.Context(), db, outbox.Config{Dialect: sqlstore.SQLite})
	require.NoError(t, err)
	defer box.Close()
	registry := prometheus.NewPedanticRegistry()
	require.NoError(t, dedupprom.RegisterOutbox(registry, "n", box))
	require.Error(t, dedupprom.RegisterOutbox(registry, "n", box))
	require.Error(t, dedupprom.RegisterOutbox(registry, "nil", nil))
	gather := func() map[string]float64 {
		families, err := registry.Gather()
		require.NoError(t, err)
		values := map[string]float64{}
		for _, family := range families {
			assert.Equal(t, "n", family.GetMetric()[0].GetLabel()[0].GetValue())
			values[family.GetName()] = family.GetMetric()[0].GetGauge().GetValue()
		}
		return values
	}
	assert.Equal(t, map[string]float64{"dedup_outbox_events": 0, "dedup_outbox_oldest_seconds": 0, "dedup_outbox_readable": 1}, gather())

	tx, err := db.Begin()
	require.NoError(t, err)
	require.NoError(t, box.Add(t.Context(), tx, "topic", message.NewMessage("old", nil), message.NewMessage("new", nil)))
	_, err = tx.Exec("UPDATE dedup_outbox SET added_at = added_at - 3600000 WHERE seq = 1")
	require.NoError(t, err)
	require.NoError(t, tx.Commit())
	assert.InDelta(t, 2, gather()["dedup_outbox_events"], 0)
	assert.InDelta(t, 3600, gather()["dedup_outbox_oldest_seconds"], 60)

	require.NoError(t, db.Close())
	assert.Equal(t, map[string]float64{"dedup_outbox_readable": 0}, gather())
}
