package policy

import (
	"errors"
	"fmt"
	"hash/crc32"
	"math/rand/v2"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/watermilldedup/watermill-dedup/dedup"
)

// OrderKey returns what msg is ordered by, which is empty if it has no key. An error
// is a reason to park it.
func OrderKey(orderBy dedup.KeyFunc, msg *message.Message) (string, error) {
	call, err := dedup.MiddlewareConfig{Key: orderBy}.Call(msg)
	if err != nil && !errors.Is(err, dedup.ErrNoKey) {
		return "", fmt.Errorf("its OrderBy key cannot be read: %w", err)
	}
	return call.Key, nil
}

// PartitionOf returns the partition, of n, that has a key's messages. Two releases
// must agree on it. A message with no key may go to any.
func PartitionOf(key string, n int) int {
	if key == "" {
		return rand.N(n)
	}
	return int(uint64(crc32.ChecksumIEEE([]byte(key))) % uint64(n))
}

// Share is what a replica knows of how the partitions are shared.
type Share struct {
	Partitions int
	Replicas   int  // this one included
	OthersWant bool // another replica has less than Least
}

// Least returns how many partitions every replica is entitled to.
func (s Share) Least() int { return s.Partitions / max(s.Replicas, 1) }

// Most returns how many partitions the replica may hold now. The ones that do not
// divide evenly go to whoever takes them first, but only once nobody is short.
func (s Share) Most() int {
	if s.OthersWant || s.Least()*max(s.Replicas, 1) == s.Partitions {
		return s.Least()
	}
	return s.Least() + 1
}
