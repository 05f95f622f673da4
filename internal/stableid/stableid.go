// Package stableid derives identifiers from lists of strings. Its output is
// stored and sent to other systems, so it must never change.
package stableid

import (
	"crypto/sha256"
	"encoding/binary"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/google/uuid"
)

// ContextKey is the context key under which a [Work] is found.
type ContextKey struct{}

// Work is a running handler that knows its own identity.
type Work interface {
	Names() (namespace, scope, key string)
	// Message returns the message being handled, or nil for other work.
	Message() *message.Message
	// Retention returns how long the work will be remembered.
	Retention() time.Duration
}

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
