package memstore_test

import (
	"context"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/memstore"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

func TestFullStoreRefusesRatherThanForgets(t *testing.T) {
	for _, config := range []memstore.Config{{MaxKeys: 10}, {MaxBytes: 1000}} {
		synctest.Test(t, func(t *testing.T) {
			guard := testenv.NewGuard(t, memstore.New(config), dedup.Config{Retention: time.Hour})
			do := func(key int) (dedup.Result, error) {
				return guard.Do(t.Context(), dedup.Call{Key: fmt.Sprint(key)}, func(context.Context) ([]byte, error) { return make([]byte, 100), nil })
			}
			for round := range 2 {
				for key := range 10 {
					_, err := do(round*10 + key)
					require.NoError(t, err)
				}
				_, err := do(99)
				require.ErrorIs(t, err, memstore.ErrFull)
				result, err := do(round * 10)
				require.NoError(t, err)
				assert.True(t, result.Replayed)
				time.Sleep(time.Hour)
			}
		})
	}
}
