package rediskey_test

import (
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/rediskey"
	"github.com/watermilldedup/watermill-dedup/internal/seeded"
)

// A key that decodes to its own ID cannot be another ID's.
func TestKeysAreDistinctAndInert(t *testing.T) {
	text := rapid.Map(rapid.SliceOf(rapid.OneOf(rapid.Byte(), rapid.SampledFrom([]byte(":%3A{}+")))), func(b []byte) string { return string(b) })
	seeded.Check(t, func(t *rapid.T) {
		id := dedup.ID{Namespace: text.Draw(t, "namespace"), Scope: text.Draw(t, "scope"), Key: text.Draw(t, "key")}
		key := rediskey.Encode("p", id)
		require.NotRegexp(t, `[^!-~]|[{}*?\[\]\\]`, key)
		got, ok := rediskey.Decode("p", key)
		require.True(t, ok)
		require.Equal(t, id, got)
	})
}

func FuzzDecode(f *testing.F) {
	f.Add("p:n:s%3A:k:%FF")
	f.Fuzz(func(t *testing.T, key string) {
		if id, ok := rediskey.Decode("p", key); ok {
			again, _ := rediskey.Decode("p", rediskey.Encode("p", id))
			require.Equal(t, id, again)
		}
	})
}
