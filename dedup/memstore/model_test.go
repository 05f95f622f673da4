package memstore_test

import (
	"math/rand/v2"
	"reflect"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/memstore"
	"github.com/watermilldedup/watermill-dedup/internal/transition"
)

// model is the plainest store: a map of whole IDs, whose records all age when time passes.
type model struct {
	records map[dedup.ID]dedup.Record
	maxKeys int
}

func (m model) apply(op dedup.Op) dedup.Reply {
	found, exists := m.records[op.ID]
	reply, next := transition.Apply(found, op)
	switch {
	case !reply.Applied:
	case next.State == dedup.Absent:
		delete(m.records, op.ID)
	case !exists && len(m.records) >= m.maxKeys:
		return dedup.Reply{Err: memstore.ErrFull}
	default:
		m.records[op.ID] = next
	}
	return reply
}

func (m model) age(by time.Duration) {
	for id, record := range m.records {
		record.TTL -= by
		m.records[id] = record
		if record.TTL <= 0 {
			delete(m.records, id)
		}
	}
}

// The keys are enough for every shard to grow, collide, wrap round and shrink.
func TestAgreesWithAMapWhileItGrowsFillsAndExpires(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const keys, maxKeys = 20_000, 8000
		random := rand.New(rand.NewPCG(1, 2))
		store := memstore.New(memstore.Config{MaxKeys: maxKeys, Logger: discard})
		want := model{map[dedup.ID]dedup.Record{}, maxKeys}
		verbs := []dedup.Verb{dedup.Claim, dedup.Claim, dedup.Complete, dedup.Complete, dedup.Renew, dedup.Release, dedup.Read, dedup.Forget}
		refused := 0
		for round := 1; round <= 150; round++ {
			for range 1000 {
				op := dedup.Op{
					Verb: verbs[random.IntN(len(verbs))], ID: idOf(random.IntN(keys)), Owner: dedup.Owner{byte(1 + random.IntN(2))},
					TTL: time.Duration(1+random.IntN(20_000)) * time.Millisecond,
				}
				if random.IntN(3) == 0 {
					op.Data = []byte{byte(round)}
				}
				expected, got := want.apply(op), apply(t, store, op)
				if !reflect.DeepEqual(expected, got) {
					require.Equal(t, expected, got, "round %d: %+v", round, op)
				}
				if got.Err != nil {
					refused++
				}
			}
			pause := time.Duration(random.IntN(400)) * time.Millisecond
			if round%50 == 0 {
				pause = 15 * time.Second
			}
			time.Sleep(pause)
			want.age(pause)
		}
		require.Positive(t, refused, "the store was never full")
	})
}
