package dedup

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"strings"
	"unicode/utf8"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/tidwall/gjson"
)

// KeyFunc returns a message's idempotency key. An empty key or [ErrNoKey] means
// that it has none. Any error is permanent.
type KeyFunc func(msg *message.Message) (string, error)

var errNoMessageID = fmt.Errorf("%w: the message has no ID; have its producer set one, or take the key from a header or the payload", ErrNoKey)

// KeyFromID keys a message by its UUID. It is the default.
func KeyFromID(msg *message.Message) (string, error) {
	if msg.UUID == "" {
		return "", errNoMessageID
	}
	return msg.UUID, nil
}

// KeyFromHeader keys a message by one or more of its headers, all of which it
// must have.
func KeyFromHeader(name string, more ...string) KeyFunc {
	names := append([]string{name}, more...)
	return func(msg *message.Message) (string, error) {
		var key strings.Builder
		for _, name := range names {
			value := msg.Metadata[name]
			if value == "" {
				return "", fmt.Errorf("%w: the message has no %q header; have its producer set it", ErrNoKey, name)
			}
			if len(names) == 1 {
				return value, nil
			}
			fmt.Fprintf(&key, "%d:%s,", len(value), value)
		}
		return key.String(), nil
	}
}

// KeyFromJSON keys a message by a string or number in its JSON payload. Dots
// in path reach into objects and arrays, as in "order.id"; a backslash escapes
// one in a name.
func KeyFromJSON(path string) KeyFunc {
	return func(msg *message.Message) (string, error) {
		if !json.Valid(msg.Payload) {
			return "", fmt.Errorf("%w: the payload is not JSON, so it has no field %q", ErrNoKey, path)
		}
		field := gjson.GetBytes(msg.Payload, path)
		switch {
		case field.Type == gjson.Number, strings.ContainsRune(field.Str, utf8.RuneError):
			return field.Raw, nil // as written: decoding would make different values equal
		case field.Type == gjson.String && field.Str != "":
			return field.Str, nil
		}
		return "", fmt.Errorf("%w: the payload has no string or number at %q; have its producer set it", ErrNoKey, path)
	}
}

// KeyFromPayload keys a message by the SHA-256 of its payload. Two real events
// with the same bytes then count as one.
func KeyFromPayload(msg *message.Message) (string, error) {
	if len(msg.Payload) == 0 {
		return "", fmt.Errorf("%w: the payload is empty, so its hash would match every other empty one", ErrNoKey)
	}
	sum := sha256.Sum256(msg.Payload)
	return hex.EncodeToString(sum[:]), nil
}
