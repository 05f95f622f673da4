package dedup_test

import (
	"bytes"
	"strings"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"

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

// withMark returns text as a producer that writes a byte order mark would.
func withMark(t *testing.T, to encoding.Encoding, text string) []byte {
	payload, err := to.NewEncoder().Bytes([]byte(text))
	require.NoError(t, err)
	return payload
}

func TestKeyFromJSONReadsByteOrderMarks(t *testing.T) {
	for name, to := range map[string]encoding.Encoding{
		"UTF-8":    unicode.UTF8BOM,
		"UTF-16LE": unicode.UTF16(unicode.LittleEndian, unicode.UseBOM),
		"UTF-16BE": unicode.UTF16(unicode.BigEndian, unicode.UseBOM),
	} {
		t.Run(name, func(t *testing.T) {
			for text, want := range map[string]string{
				`{"order":{"id":"Zoë-😀"}}`:            "Zoë-😀",
				"\r\n{\"Order\": {\"Id\": 1.50}}\r\n": "1.50",
				`{"order":{"id":"\ud800"}}`:           `"\ud800"`,
			} {
				msg := message.NewMessage("", withMark(t, to, text))
				key, err := dedup.KeyFromJSON("order.id")(msg)
				require.NoError(t, err)
				assert.Equal(t, want, key)
				assert.Equal(t, withMark(t, to, text), []byte(msg.Payload), "the handler must get the payload as it came")
			}
			_, err := dedup.KeyFromJSON("order.id")(message.NewMessage("", withMark(t, to, `{"order":`)))
			require.ErrorIs(t, err, dedup.ErrNoKey)
		})
	}
}

// Decoding turns every broken character into the same one, so that two orders
// would share a key and the second would be lost.
func TestKeyFromJSONRefusesBrokenUTF16(t *testing.T) {
	payload := withMark(t, unicode.UTF16(unicode.BigEndian, unicode.UseBOM), `{"id":"a?"}`)
	payload = bytes.Replace(payload, []byte("\x00?"), []byte("\xd8\x00"), 1)
	_, err := dedup.KeyFromJSON("id")(message.NewMessage("", payload))
	assertRefused(t, err, "UTF-16")
}

// assertRefused checks for an error that AllowKeyless does not let through.
func assertRefused(t *testing.T, err error, mentions ...string) {
	t.Helper()
	require.Error(t, err)
	assert.NotErrorIs(t, err, dedup.ErrNoKey)
	assert.True(t, dedup.IsPermanent(err))
	assert.NotContains(t, err.Error(), "secret")
	for _, text := range mentions {
		assert.ErrorContains(t, err, text)
	}
}

type pathCase struct{ path, payload, want string }

func checkPaths(t *testing.T, cases []pathCase) {
	t.Helper()
	for _, c := range cases {
		key, err := dedup.KeyFromJSON(c.path)(message.NewMessage("", []byte(c.payload)))
		assert.Equal(t, c.want, key, "%s in %s", c.path, c.payload)
		if c.want == "" {
			assert.ErrorIs(t, err, dedup.ErrNoKey, "%s in %s", c.path, c.payload)
		}
	}
}

// Stores hold keys that these paths gave, so none of them may change.
func TestKeyFromJSONKeepsItsKeys(t *testing.T) {
	checkPaths(t, []pathCase{
		{"id", `{"ID":"a","id":"b","Id":"c"}`, "b"},
		{"id", `{"id":"a","id":"b"}`, "a"},
		{"id", `{"id":" a "}`, " a "},
		{"id", "{\"id\":\"\ufeffa\"}", "\ufeffa"},
		{"id", "{\"id\":\"caf\xe9\"}", "\"caf\xe9\""},
		{"items.1.id", `{"items":[{"id":1},{"id":2}]}`, "2"},
		{"items.#", `{"items":[7,8,9]}`, "3"},
		{`items.#(kind=="b").id`, `{"items":[{"kind":"a","id":1},{"kind":"b","id":2}]}`, "2"},
		{"items.@reverse.0", `{"items":[7,8,9]}`, "9"},
		{"[a,b].@tostr", `{"a":1,"b":2}`, "[1,2]"},
		{"a|b", `{"a|b":1,"a":{"b":2}}`, "2"},
		{"a*b", `{"axb":1,"a*b":2}`, "1"},
		{`a\*b`, `{"axb":1,"a*b":2}`, "2"},
		{`a\.b`, `{"a":{"b":1},"a.b":2}`, "2"},
		{"@id", `{"@id":"a"}`, "a"},
		{`\@this`, `{"@this":"a"}`, "a"},
	})
}

func TestKeyFromJSONFindsLiteralNames(t *testing.T) {
	checkPaths(t, []pathCase{
		{"@values", `{"@values":"a"}`, "a"},
		{"order.@this", `{"order":{"@this":"a"}}`, "a"},
		{"a*b", `{"axb":{},"a*b":"a"}`, "a"},
		{"a|b", `{"a|b":"a"}`, "a"},
		{"[id]", `{"[id]":"a"}`, "a"},
		{"!true", `{"!true":"a"}`, "a"},
		{"a.b", `{"a.b":"a"}`, ""},
	})
}

func TestKeyFromJSONIgnoresCase(t *testing.T) {
	checkPaths(t, []pathCase{
		{"order.id", `{"Order":{"ID":"a"}}`, "a"},
		{"order.id", `{"order":{"total":1},"Order":{"id":"a"}}`, "a"},
		{"items.1.id", `{"Items":[{"Id":1},{"Id":2}]}`, "2"},
		{`a\.b.@id`, `{"A.B":{"@ID":"a"}}`, "a"},
		{"größe", `{"GR\u00d6ßE":"a"}`, "a"},
		{"id", `{"ID":7,"Id":"7"}`, "7"},
		{"id", `{"id":null,"ID":"a"}`, ""},
		{"id", `{"ID":null}`, ""},
		{"id", `{"_id":"a"}`, ""},
		{"id.", `{"ID":"a"}`, ""},
	})
	for payload, names := range map[string][]string{
		`{"order":{"ID":"secret1","Id":"secret2"}}`:           {`"order.ID"`, `"order.Id"`},
		`{"order":{"ID":"secret1"},"Order":{"id":"secret2"}}`: {`"order.ID"`, `"Order.id"`},
		`{"order":{"ID":null,"Id":"secret"}}`:                 {`"order.ID"`, `"order.Id"`},
	} {
		_, err := dedup.KeyFromJSON("order.id")(message.NewMessage("", []byte(payload)))
		assertRefused(t, err, append(names, "ambiguous")...)
	}
}

func TestKeyFromHeaderIgnoresCase(t *testing.T) {
	keyOf := func(headers message.Metadata, more ...string) (string, error) {
		msg := message.NewMessage("", nil)
		msg.Metadata = headers
		return dedup.KeyFromHeader("order-id", more...)(msg)
	}
	for want, headers := range map[string]message.Metadata{
		"a":   {"Order-Id": "a"},
		"b":   {"Order-Id": "a", "order-id": "b", "ORDER-ID": "c"},
		"c":   {"Order-Id": "c", "ORDER-ID": "c"},
		" D ": {"Order-Id": " D "}, //nolint:gocritic // The spaces are part of the key.
	} {
		key, err := keyOf(headers)
		assert.NoError(t, err)
		assert.Equal(t, want, key)
	}
	key, _ := keyOf(message.Metadata{"Order-Id": "7", "SOURCE": "shop"}, "source")
	assert.Equal(t, "1:7,4:shop,", key)

	_, err := keyOf(message.Metadata{"order-id": "", "Order-Id": "a"})
	require.ErrorIs(t, err, dedup.ErrNoKey)
	_, err = keyOf(message.Metadata{"Order-Id": "secret1", "ORDER-ID": "secret2"})
	assertRefused(t, err, "ambiguous", `"ORDER-ID"`, `"Order-Id"`)
}
