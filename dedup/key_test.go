package dedup_test

import (
	"strings"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/dedup"
)

func TestKeyFromJSON(t *testing.T) {
	for payload, want := range map[string]string{
		`{"order":{"id":"A-1"}}`:                   "A-1",
		"{\r\n\"order\": {\"id\": \"\\u0041-1\"}}": "A-1",
		`{"order":{"id":9007199254740993}}`:        "9007199254740993",
		`{"order":{"id":"\ud800"}}`:                `"\ud800"`,
		`{"order":{"id":""}}`:                      "",
		`{"order":{"id":null}}`:                    "",
		`{"order":{"id":true}}`:                    "",
		`{"order":{"id":{"secret":1}}}`:            "",
		`{"order":{"id":"secret"`:                  "",
		strings.Repeat("[", 1<<20):                 "",
	} {
		key, err := dedup.KeyFromJSON("order.id")(message.NewMessage("", []byte(payload)))
		assert.Equal(t, want, key)
		if want == "" {
			require.ErrorIs(t, err, dedup.ErrNoKey)
			assert.NotContains(t, err.Error(), "secret")
		}
	}
}

func TestKeyFromHeader(t *testing.T) {
	msg := newMessage("")
	msg.Metadata = message.Metadata{"source": "shop,1", "id": "7"}
	key, _ := dedup.KeyFromHeader("id")(msg)
	assert.Equal(t, "7", key)
	key, _ = dedup.KeyFromHeader("source", "id")(msg)
	assert.Equal(t, "6:shop,1,1:7,", key)
	_, err := dedup.KeyFromHeader("id", "tenant")(msg)
	require.ErrorIs(t, err, dedup.ErrNoKey)
	require.ErrorContains(t, err, `"tenant"`)
}

func TestKeyFromPayload(t *testing.T) {
	key, _ := dedup.KeyFromPayload(message.NewMessage("", []byte("abc")))
	assert.Equal(t, "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad", key)
	_, err := dedup.KeyFromPayload(message.NewMessage("", nil))
	require.ErrorIs(t, err, dedup.ErrNoKey)
}
