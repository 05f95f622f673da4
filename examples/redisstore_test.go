package examples

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

func TestRedisStoreRemembersAcrossRuns(t *testing.T) {
	t.Parallel()
	program, addr := testenv.Build(t, "./examples/redisstore"), testenv.StartRedis(t).Addr
	assert.Equal(t, "sending invoice 1001\n", output(t, program, "-redis", addr))
	assert.Empty(t, output(t, program, "-redis", addr))
}
