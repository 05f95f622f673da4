package storetest_test

import (
	"testing"

	"github.com/watermilldedup/watermill-dedup/dedup/memstore"
	"github.com/watermilldedup/watermill-dedup/dedup/storetest"
)

// This is also memstore's conformance test.
func TestStore(t *testing.T) {
	storetest.Run(t, memstore.New(memstore.Config{}))
}
