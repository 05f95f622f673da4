package redisstore_test

import (
	"testing"

	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

// The store is tested on real servers in test/redistest.

func TestMain(m *testing.M) { testenv.Main(m) }

func redisAddr() string { return testenv.StartRedis(testenv.Package).Addr }
