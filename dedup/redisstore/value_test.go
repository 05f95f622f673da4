package redisstore

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/dedup"
)

func FuzzValue(f *testing.F) {
	for _, seed := range []string{"", bareDone, encode(claimedTag, dedup.Owner{1}, nil), encode(doneTag, dedup.Owner{2}, []byte("data"))} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, value string) {
		reply := decode(value)
		require.False(t, reply.Applied)
		if reply.Err != nil {
			require.ErrorIs(t, reply.Err, dedup.ErrCorrupt)
		} else if value != bareDone {
			require.Equal(t, strings.ToLower(value[:headLen])+value[headLen:], encode(value[:len(doneTag)], reply.Record.Owner, reply.Record.Data))
		}
	})
}
