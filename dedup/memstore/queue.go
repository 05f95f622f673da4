package memstore

import (
	"time"

	"github.com/watermilldedup/watermill-dedup/dedup"
)

type entry struct {
	id      dedup.ID
	data    []byte
	expires time.Duration // since the Store's epoch
	index   int           // in the expiryQueue
	owner   dedup.Owner
	state   dedup.State
}

// expiryQueue is a container/heap of entries, soonest expiry first.
type expiryQueue []*entry

func (q *expiryQueue) Len() int           { return len(*q) }
func (q *expiryQueue) Less(i, j int) bool { return (*q)[i].expires < (*q)[j].expires }

func (q *expiryQueue) Swap(i, j int) {
	s := *q
	s[i], s[j] = s[j], s[i]
	s[i].index, s[j].index = i, j
}

func (q *expiryQueue) Push(x any) {
	e, _ := x.(*entry)
	e.index = len(*q)
	*q = append(*q, e)
}

func (q *expiryQueue) Pop() any {
	last := len(*q) - 1
	e := (*q)[last]
	(*q)[last] = nil
	*q = (*q)[:last]
	return e
}
