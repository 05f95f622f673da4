package sqltest

import (
	"context"
	"database/sql"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/memstore"
	"github.com/watermilldedup/watermill-dedup/dedup/redisstore"
	"github.com/watermilldedup/watermill-dedup/dedup/sqlstore"
	"github.com/watermilldedup/watermill-dedup/dedup/token"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/internal/testenv/testdb"
)

func TestTokensOnEveryStore(t *testing.T) {
	t.Run("memory", func(t *testing.T) { redeemConcurrently(t, memstore.New(memstore.Config{})) })
	t.Run("Redis", func(t *testing.T) {
		redeemConcurrently(t, redisstore.New(testenv.StartRedis(t).Client(t), redisstore.Config{}))
	})
	testdb.Each(t, func(t *testing.T, d testdb.Database, db *sql.DB) {
		redeemConcurrently(t, newStore(t, db, sqlstore.Config{Dialect: d.Dialect}))
	}, testdb.Plain)
}

// Of 100 submissions through two Guards, the first to run fails and the second succeeds.
func redeemConcurrently(t *testing.T, store dedup.Store) {
	var issuers []*token.Issuer
	for _, ttl := range []time.Duration{time.Hour, time.Millisecond} {
		issuer, err := token.New(testenv.NewGuard(t, store, dedup.Config{Namespace: "n"}).Guard, token.Config{Purpose: "checkout", TTL: ttl})
		require.NoError(t, err)
		issuers = append(issuers, issuer)
	}
	valid, err := issuers[0].Issue(t.Context(), "ann")
	require.NoError(t, err)
	brief, err := issuers[1].Issue(t.Context(), "ann")
	require.NoError(t, err)

	var runs, used atomic.Int32
	var wg sync.WaitGroup
	for i := range 100 {
		wg.Go(func() {
			err := issuers[i%2].Redeem(t.Context(), "ann", valid, func(context.Context) error {
				if time.Sleep(5 * time.Millisecond); runs.Add(1) == 1 {
					return errBoom
				}
				return nil
			})
			if errors.Is(err, token.ErrUsed) {
				used.Add(1)
			}
		})
	}
	wg.Wait()
	assert.Equal(t, []int32{2, 98}, []int32{runs.Load(), used.Load()})
	require.ErrorIs(t, issuers[0].Redeem(t.Context(), "ann", brief, nil), token.ErrExpired)
}
