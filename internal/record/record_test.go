package record_test

import (
	"bytes"
	"encoding/binary"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/internal/record"
)

// These bytes are stored by users, and must stay readable.
const (
	goldenSum        = "\xba\x78\x16\xbf\x8f\x01\xcf\xea\x41\x41\x40\xde\x5d\xae\x22\x23"
	goldenOutputs    = "\x02id\x02\x01a\x011\x01b\x00\x04body"
	goldenCompressed = "\x01\x09\x80\x10\x04ab\x11\x02\x19\x00\xf2\x06"
)

func TestGoldenBodies(t *testing.T) {
	for data, body := range map[string]record.Body{
		"":                            {},
		"\x01\x01ok":                  {Kind: record.Result, Payload: []byte("ok")},
		"\x01\x03":                    {Kind: record.Dropped},
		"\x01\x04" + goldenSum:        {Sum: record.SumOf([]byte("abc"))},
		"\x01\x05" + goldenSum + "ok": {Sum: record.SumOf([]byte("abc")), Kind: record.Result, Payload: []byte("ok")},
		"\x01\x02" + goldenOutputs:    {Kind: record.Outputs, Payload: []byte(goldenOutputs)},
	} {
		assert.Equal(t, data, string(body.Encode()))
		got, err := record.Decode([]byte(data))
		require.NoError(t, err)
		assert.Equal(t, body, got)
	}
	got, err := record.Decode([]byte(goldenCompressed))
	require.NoError(t, err)
	assert.Equal(t, bytes.Repeat([]byte("ab"), 1024), got.Result())
}

func TestGoldenOutputs(t *testing.T) {
	want := message.NewMessage("id", []byte("body"))
	want.Metadata = message.Metadata{"a": "1", "b": ""}
	assert.Equal(t, goldenOutputs, string(record.EncodeMessages([]*message.Message{want})))
	got, err := record.DecodeMessages([]byte(goldenOutputs + goldenOutputs))
	require.NoError(t, err)
	require.Len(t, got, 2)
	assert.True(t, want.Equals(got[1]))
}

func TestDecompressionIsBounded(t *testing.T) {
	_, err := record.Decode(binary.AppendUvarint([]byte("\x01\x09"), 1<<31))
	require.ErrorContains(t, err, "limit")
}

func FuzzDecode(f *testing.F) {
	f.Add([]byte(goldenCompressed))
	f.Add([]byte("\x01\x06" + goldenSum + goldenOutputs))
	f.Fuzz(func(t *testing.T, data []byte) {
		body, err := record.Decode(data)
		if err != nil || body.Kind == record.None {
			return
		}
		require.LessOrEqual(t, len(body.Payload), record.MaxPayload)
		again, err := record.Decode(body.Encode())
		require.NoError(t, err)
		require.True(t, again.Sum == body.Sum && again.Kind == body.Kind && bytes.Equal(again.Payload, body.Payload))
	})
}

func FuzzDecodeMessages(f *testing.F) {
	f.Add([]byte(goldenOutputs))
	f.Fuzz(func(t *testing.T, data []byte) {
		messages, err := record.DecodeMessages(data)
		if err != nil {
			return
		}
		again, err := record.DecodeMessages(record.EncodeMessages(messages))
		require.NoError(t, err)
		require.Len(t, again, len(messages))
		for i := range again {
			require.True(t, again[i].Equals(messages[i]))
		}
	})
}
