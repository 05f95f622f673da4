package history_test

import (
	"testing"

	"github.com/watermilldedup/watermill-dedup/dedup/memstore"
	"github.com/watermilldedup/watermill-dedup/test/history"
)

func TestMemstoreIsLinearizable(t *testing.T) { history.Check(t, memstore.New(memstore.Config{}), nil) }
