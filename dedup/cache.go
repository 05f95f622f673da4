package dedup

import (
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
)

// maxCached is the largest record that is cached, which bounds the cache's memory.
const maxCached = 4 << 10

// cache holds the Guard's own completions: only for those does it know, without
// asking, a time before which the store's record cannot expire. A nil cache
// holds nothing.
type cache struct {
	entries *lru.Cache[ID, cached]
}

type cached struct {
	data    []byte
	expires time.Time
}

func newCache(size int) *cache {
	if size == 0 {
		return nil
	}
	entries, _ := lru.New[ID, cached](size) // fails only for a size below one
	return &cache{entries: entries}
}

func (c *cache) get(id ID) (data []byte, ok bool) {
	if c == nil {
		return nil, false
	}
	entry, ok := c.entries.Get(id)
	return entry.data, ok && time.Now().Before(entry.expires)
}

func (c *cache) put(id ID, data []byte, expires time.Time) {
	if c != nil && len(data) <= maxCached {
		c.entries.Add(id, cached{data: data, expires: expires})
	}
}

func (c *cache) remove(id ID) {
	if c != nil {
		c.entries.Remove(id)
	}
}
