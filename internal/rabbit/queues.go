package rabbit

import (
	"strconv"
	"strings"
	"time"
)

// Queues names the queues that serve a queue.
type Queues string

// Dead holds parked messages.
func (q Queues) Dead() string { return string(q) + ".dead" }

// own starts the names of the other queues. It is one that users will not have
// given a queue of theirs, which would be consumed.
func (q Queues) own() string { return string(q) + ".dedup." }

// Due holds messages that are due for another try.
func (q Queues) Due() string { return q.own() + "due" }

// Delay holds messages for d, and then passes them to Due.
func (q Queues) Delay(d time.Duration) string { return q.own() + "wait." + d.String() }

// Suspect holds messages that may be crashing their consumers.
func (q Queues) Suspect() string { return q.own() + "suspect" }

// Active holds a token. Whichever replica has that may consume an ordered queue.
func (q Queues) Active() string { return q.own() + "active" }

// Partition holds the messages of some of the keys. They are numbered from zero.
func (q Queues) Partition(i int) string { return q.own() + "part." + strconv.Itoa(i) }

// IsPartition reports whether name is that of a partition.
func (q Queues) IsPartition(name string) bool { return strings.HasPrefix(name, q.own()+"part.") }

// Layout holds a message that says over how many partitions the keys are spread.
func (q Queues) Layout() string { return q.own() + "layout" }

// Sorting is empty. It has a consumer while a replica sorts messages into the partitions.
func (q Queues) Sorting() string { return q.own() + "sorting" }

// Sharing is empty. Its consumers are the replicas that share that many partitions.
func (q Queues) Sharing(partitions int) string { return q.own() + "share." + strconv.Itoa(partitions) }

// Wanting is empty. Its consumers are those of Sharing that have less than their share.
func (q Queues) Wanting(partitions int) string { return q.own() + "want." + strconv.Itoa(partitions) }
