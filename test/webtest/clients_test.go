package webtest

import (
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hashicorp/go-retryablehttp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/dedup/deduphttp"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

// serveSlowly serves a payment, with default settings, that ends only when a retry
// has arrived and had time to be refused.
func serveSlowly(t *testing.T) (*site, *slowPayment) {
	s, p := newSite(t), &slowPayment{letGo: make(chan struct{}), body: receipt}
	guarded := s.keys(deduphttp.Config{})(p)
	var requests atomic.Int32
	s.serve(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if requests.Add(1) == 2 {
			time.AfterFunc(200*time.Millisecond, func() { close(p.letGo) })
		}
		guarded.ServeHTTP(w, r)
	}))
	return s, p
}

func curl(t *testing.T, s *site, args ...string) string {
	args = append([]string{"--disable", "--noproxy", "*", "--silent", "--header", "Idempotency-Key: k", s.url}, args...)
	out, err := exec.CommandContext(t.Context(), testenv.Tool(t, "curl"), args...).Output()
	require.NoError(t, err)
	return string(out)
}

func TestCurlRetryGetsTheFirstResponse(t *testing.T) {
	t.Parallel()
	s, p := serveSlowly(t)
	assert.Equal(t, receipt, curl(t, s, "--retry", "5", "--max-time", "1", "--data", "amount=1"))
	assert.EqualValues(t, 1, p.effects.Load())
}

func TestRetryablehttpGetsTheFirstResponse(t *testing.T) {
	t.Parallel()
	s, p := serveSlowly(t)
	client := retryablehttp.NewClient()
	client.Logger, client.RetryWaitMin, client.HTTPClient.Timeout = nil, 10*time.Millisecond, time.Second
	r, err := retryablehttp.NewRequest(http.MethodPost, s.url, []byte("amount=1"))
	require.NoError(t, err)
	r.Header.Set("Idempotency-Key", "k")
	response, err := client.Do(r)
	require.NoError(t, err)
	defer response.Body.Close()
	body, _ := io.ReadAll(response.Body)
	assert.Equal(t, receipt, string(body))
	assert.EqualValues(t, 1, p.effects.Load())
}

func TestCurlUploadsAFileAgain(t *testing.T) {
	t.Parallel()
	s, p := newSite(t), &slowPayment{letGo: make(chan struct{}), body: receipt}
	close(p.letGo)
	s.serve(s.keys(deduphttp.Config{})(p))
	file := filepath.Join(t.TempDir(), "invoice.txt")
	upload := func(content string) string {
		require.NoError(t, os.WriteFile(file, []byte(content), 0o600))
		return curl(t, s, "--form", "note=May", "--form", "invoice=@"+file)
	}
	assert.Equal(t, receipt, upload("100"))
	assert.Equal(t, receipt, upload("100"))
	assert.Contains(t, upload("999"), "key_reused")
	assert.EqualValues(t, 1, p.effects.Load())
}
