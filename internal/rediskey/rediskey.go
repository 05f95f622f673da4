// Package rediskey turns record IDs into Redis keys and back. The format is
// described in docs/formats.md, and must never change.
package rediskey

import (
	"net/url"
	"strings"

	"github.com/watermilldedup/watermill-dedup/dedup"
)

// DefaultPrefix starts every key unless the store is given another.
const DefaultPrefix = "dedup"

// Encode returns prefix:namespace:scope:key.
func Encode(prefix string, id dedup.ID) string {
	return prefix + ":" + Escape(id.Namespace) + ":" + Escape(id.Scope) + ":" + escape(id.Key, false)
}

// Escape returns a namespace or a scope as it stands in a key.
func Escape(name string) string { return escape(name, true) }

// escape percent-encodes whatever is not visible ASCII, and what would act in
// Redis: braces pick a Cluster slot, and the rest are wildcards in patterns.
// Colons are left alone in the last part, where they separate nothing.
func escape(s string, colons bool) string {
	const digits = "0123456789ABCDEF"
	var out []byte
	for i := range len(s) {
		c := s[i]
		switch {
		case special[c] || c == ':' && colons:
			if out == nil {
				out = append(make([]byte, 0, 2*len(s)), s[:i]...)
			}
			out = append(out, '%', digits[c>>4], digits[c&15])
		case out != nil:
			out = append(out, c)
		}
	}
	if out == nil {
		return s
	}
	return string(out)
}

var special = func() (table [256]bool) {
	for c := range table {
		table[c] = c <= ' ' || c > '~' || strings.IndexByte(`%{}*?[]\`, byte(c)) >= 0
	}
	return table
}()

// Decode reverses [Encode].
func Decode(prefix, key string) (dedup.ID, bool) {
	rest, ok := strings.CutPrefix(key, prefix+":")
	parts := strings.SplitN(rest, ":", 3)
	if !ok || len(parts) != 3 {
		return dedup.ID{}, false
	}
	for i, part := range parts {
		var err error
		parts[i], err = url.PathUnescape(part)
		if err != nil {
			return dedup.ID{}, false
		}
	}
	return dedup.ID{Namespace: parts[0], Scope: parts[1], Key: parts[2]}, true
}
