package transports

import (
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

func TestRedisStreamExample(t *testing.T) {
	t.Parallel()
	program := filepath.Join(t.TempDir(), "redisstream")
	out, err := exec.CommandContext(t.Context(), "go", "build", "-o", program, "./examples/redisstream").CombinedOutput()
	require.NoError(t, err, "%s", out)

	service := testenv.Run(t, &testenv.Process{Path: program, Args: []string{"-redis", testenv.StartRedis(t).Addr}})
	testenv.AwaitCount(t, "charges of the last order", 1, func() int { return strings.Count(service.Output(), "charged order-2") })
	assert.Equal(t, 1, strings.Count(service.Output(), "charged order-1"))
}
