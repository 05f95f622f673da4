package rediskey

import (
	"crypto/sha256"
	"strconv"
	"strings"
	"sync"

	"github.com/watermilldedup/watermill-dedup/dedup"
)

const (
	slots = 16384 // in a Redis Cluster

	// FingerprintSize is how many bytes stand for a key within its bucket.
	FingerprintSize = 10
)

// Notice returns the key that exists for as long as namespace may have buckets.
// No record has this key, as "%co" is not an escape.
func Notice(prefix, namespace string) string {
	return prefix + ":" + Escape(namespace) + ":%compact"
}

// Bucket returns the key that holds id in compact form, given id's own key. The
// two are in one Cluster slot if the prefix [AllowsBuckets].
func Bucket(prefix string, id dedup.ID, key string) string {
	return prefix + ":" + Escape(id.Namespace) + ":" + Escape(id.Scope) + ":{" + tags()[slot(key)] + "}"
}

// IsBucket reports whether key is a bucket's. A record's key has its braces escaped.
func IsBucket(key string) bool { return strings.HasSuffix(key, "}") }

// AllowsBuckets reports whether prefix has either no opening brace or a whole hash
// tag. Any other would spoil a bucket's own tag.
func AllowsBuckets(prefix string) bool {
	_, rest, opens := strings.Cut(prefix, "{")
	return !opens || strings.IndexByte(rest, '}') > 0
}

// Fingerprint returns what stands for a record's key in its bucket.
func Fingerprint(key string) []byte {
	sum := sha256.Sum256([]byte(key))
	return sum[:FingerprintSize]
}

// tags has, for each slot, the smallest number that Redis puts in it.
var tags = sync.OnceValue(func() *[slots]string {
	var tags [slots]string
	for n, missing := 0, slots; missing > 0; n++ {
		tag := strconv.Itoa(n)
		if s := slot(tag); tags[s] == "" {
			tags[s] = tag
			missing--
		}
	}
	return &tags
})

// slot returns the Cluster slot of a key that has no hash tag.
func slot(key string) uint16 {
	var crc uint16
	for i := range len(key) {
		crc = crc<<8 ^ crcTable[byte(crc>>8)^key[i]]
	}
	return crc % slots
}

// crcTable is for CRC-16/XMODEM, which go-redis does not export.
var crcTable = func() (table [256]uint16) {
	const polynomial = 0x1021
	for i := range table {
		crc := uint16(i) << 8
		for range 8 {
			crc = crc<<1 ^ (crc>>15)*polynomial
		}
		table[i] = crc
	}
	return table
}()
