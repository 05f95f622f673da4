package deduphttp

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/internal/record"
)

// These are stored by users, and must stay readable.
const goldenResponse = "\x01\x00\xc9\x01\x02\x01A\x02\x011\x012\x01B\x00body"

func TestGoldenFormat(t *testing.T) {
	for data, want := range map[string]response{
		goldenResponse: {status: 201, header: http.Header{"A": {"1", "2"}, "B": nil}, body: []byte("body")},
		"\x01\x00\xc8\x01\x01\x11Dedup-Upload-1-ab\x00": {status: 200, upload: "ab", header: http.Header{}, body: []byte{}},
		"\x01\x01\xc8\x01\x00":                          {status: 200, dropped: true, header: http.Header{}, body: []byte{}},
	} {
		assert.Equal(t, data, string(want.encode()))
		got, err := decodeResponse([]byte(data))
		require.NoError(t, err)
		assert.Equal(t, want, got)
	}

	config := Config{Caller: func(*http.Request) string { return "ann" }}
	require.NoError(t, config.prepare())
	r := httptest.NewRequest(http.MethodPost, "/orders?q", strings.NewReader("body"))
	r.Header.Set(keyHeader, "k")
	x, _ := config.read(nil, r)
	assert.Equal(t, "k:ba4de9cf-2320-8491-ba24-ecdeb2d71799", x.call.Key)
	assert.Equal(t, record.SumOf([]byte("\x01qbody")), record.SumOf(x.call.Fingerprint))
}

func TestHeadersNamedByConnectionAreNotStored(t *testing.T) {
	got, err := decodeResponse(response{status: 200, header: http.Header{"Connection": {"close, x-hop"}, "X-Hop": {"1"}, "X-Kept": {"1"}}}.encode())
	require.NoError(t, err)
	assert.Equal(t, http.Header{"X-Kept": {"1"}}, got.header)
}

func FuzzReplay(f *testing.F) {
	f.Add([]byte(goldenResponse))
	f.Fuzz(func(t *testing.T, data []byte) {
		w := httptest.NewRecorder()
		if err := replay(w, httptest.NewRequest(http.MethodPost, "/", nil), data); err != nil {
			require.ErrorIs(t, err, errUnreadable)
			require.Empty(t, w.Header())
		}
	})
}

func FuzzUnquote(f *testing.F) {
	f.Add(`a\"b`)
	f.Fuzz(func(t *testing.T, key string) {
		_, _ = unquote(`"` + key)
		got, ok := unquote(`"` + strings.NewReplacer(`\`, `\\`, `"`, `\"`).Replace(key) + `"`)
		require.True(t, ok)
		require.Equal(t, key, got)
	})
}
