package dedup

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/tidwall/gjson"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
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
// must have. Values are taken exactly as they are.
//
// A header with exactly the given name wins; otherwise letter case is ignored.
// If several headers then match and their values differ, the error is not
// [ErrNoKey], so that AllowKeyless does not run the message unguarded.
func KeyFromHeader(name string, more ...string) KeyFunc {
	names := append([]string{name}, more...)
	return func(msg *message.Message) (string, error) {
		var key strings.Builder
		for _, name := range names {
			value, err := headerValue(msg.Metadata, name)
			if err != nil {
				return "", err
			}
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

func headerValue(headers message.Metadata, name string) (string, error) {
	if value, ok := headers[name]; ok {
		return value, nil
	}
	var matches []keyMatch
	for written, value := range headers {
		if strings.EqualFold(written, name) {
			matches = append(matches, keyMatch{name: written, key: value})
		}
	}
	// A map has no order, and the same message should give the same error.
	slices.SortFunc(matches, func(a, b keyMatch) int { return strings.Compare(a.name, b.name) })
	return chooseKey("header", name, matches)
}

// KeyFromJSON keys a message by a string or number in its JSON payload, which
// is UTF-8, or UTF-16 if it starts with a byte order mark. A number counts as
// it is written, so 1 and 1.0 are different keys.
//
// The path is in [GJSON syntax]. Dots reach into objects and arrays, as in
// "order.id" and "items.0.id". But * and ? are wildcards, | separates as a dot
// does, # counts or queries an array, and a name that starts with @, !, [ or {
// may be a modifier, a constant or a list of paths. A backslash makes the next
// character plain, as in `a\.b`, `a\*b` and `\@this`.
//
// If that gives no key, the path is read again as plain names between dots.
// A field with exactly those names wins; otherwise letter case is ignored.
// If several fields then match and their values differ, the error is not
// [ErrNoKey], so that AllowKeyless does not run the message unguarded.
//
// [GJSON syntax]: https://github.com/tidwall/gjson/blob/master/SYNTAX.md
func KeyFromJSON(path string) KeyFunc {
	names := splitJSONPath(path)
	plainPath := strings.Join(names, ".")
	return func(msg *message.Message) (string, error) {
		payload, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), msg.Payload)
		if err != nil || !json.Valid(payload) {
			return "", fmt.Errorf("%w: the payload is not JSON, so it has no field %q", ErrNoKey, path)
		}
		key := keyOfField(gjson.GetBytes(payload, path))
		if key == "" {
			key, err = chooseKey("field", plainPath, matchFields(gjson.ParseBytes(payload), names, ""))
		}
		switch {
		case err != nil:
			return "", err
		case key == "":
			return "", fmt.Errorf("%w: the payload has no string or number at %q; have its producer set it", ErrNoKey, path)
		case strings.ContainsRune(key, utf8.RuneError) && !bytes.HasSuffix(msg.Payload, payload):
			// Decoding makes all broken characters equal, so different keys would be too.
			return "", Permanent(fmt.Errorf("dedup: the field %q has a broken UTF-16 character; have its producer write valid text", path))
		}
		return key, nil
	}
}

// keyOfField returns "" unless field is a number or a string.
func keyOfField(field gjson.Result) string {
	switch {
	case field.Type == gjson.Number, strings.ContainsRune(field.Str, utf8.RuneError):
		return field.Raw // Decoding would make different values equal.
	case field.Type == gjson.String:
		return field.Str
	}
	return ""
}

// splitJSONPath splits path at the dots that no backslash escapes.
func splitJSONPath(path string) []string {
	var names []string
	var name []byte
	escaped := false
	for _, c := range []byte(path) {
		switch {
		case escaped:
			name = append(name, c)
			escaped = false
		case c == '\\':
			escaped = true
		case c == '.':
			names = append(names, string(name))
			name = nil
		default:
			name = append(name, c)
		}
	}
	return append(names, string(name))
}

// matchFields returns the fields that names lead to from parent, in any letter
// case. An array's items are named by their indexes. Each match's name starts
// with prefix.
func matchFields(parent gjson.Result, names []string, prefix string) []keyMatch {
	if parent.Type != gjson.JSON {
		return nil
	}
	var matches []keyMatch
	for name, field := range parent.ForEach {
		written := name.String()
		if !strings.EqualFold(written, names[0]) {
			continue
		}
		if len(names) == 1 {
			matches = append(matches, keyMatch{name: prefix + written, key: keyOfField(field)})
		} else {
			matches = append(matches, matchFields(field, names[1:], prefix+written+".")...)
		}
	}
	return matches
}

// keyMatch is a header or a field, under the name that its producer wrote.
type keyMatch struct{ name, key string }

// chooseKey returns the key of the match that has exactly the wanted name, or
// else the key on which all agree. It does not guess, because a wrong key can
// make a new message look like a duplicate.
func chooseKey(kind, wanted string, matches []keyMatch) (string, error) {
	if len(matches) == 0 {
		return "", nil
	}
	for _, match := range matches {
		if match.name == wanted {
			return match.key, nil
		}
	}
	first := matches[0]
	for _, other := range matches[1:] {
		if other.key != first.key {
			return "", Permanent(fmt.Errorf("dedup: the %s %q is ambiguous: %q and %q have different values; name one exactly, or have the producer send one",
				kind, wanted, first.name, other.name))
		}
	}
	return first.key, nil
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
