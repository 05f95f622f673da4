// Package stableid derives identifiers from lists of strings. Its output is
// stored and sent to other systems, so it must never change.
package stableid

import (
	"crypto/sha256"
	"encoding/binary"

	"github.com/google/uuid"
)

// Append appends parts to dst, each behind its length, so that different lists
// never give the same bytes.
func Append(dst []byte, parts ...string) []byte {
	for _, part := range parts {
		dst = binary.AppendUvarint(dst, uint64(len(part)))
		dst = append(dst, part...)
	}
	return dst
}

// UUID returns a version 8 UUID made from the SHA-256 of parts.
func UUID(parts ...string) string {
	return uuid.NewHash(sha256.New(), uuid.Nil, Append(nil, parts...), 8).String()
}
