// Package storetest checks that a [dedup.Store] keeps its contract. A store's own
// tests need one function:
//
//	func TestStore(t *testing.T) {
//		storetest.Run(t, memstore.New(memstore.Config{}))
//	}
package storetest

import (
	"bytes"
	"crypto/rand"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/watermilldedup/watermill-dedup/dedup"
)

const (
	long  = time.Hour
	brief = 20 * time.Millisecond
)

var (
	ours   = dedup.Owner{1, 0, ':', 0xff}
	theirs = dedup.Owner{1, 0, ':', 0xff, 15: 1}
)

// Run runs the suite against store. It writes only to namespaces of its own,
// whose records expire within an hour.
func Run(t *testing.T, store dedup.Store) {
	t.Helper()
	for name, test := range map[string]func(*suite){
		"Transitions": transitions, "Expiry": expiry, "DistinctIDs": distinctIDs,
		"Data": data, "LargeBatch": largeBatch, "OneWinner": oneWinner,
	} {
		t.Run(name, func(t *testing.T) { test(&suite{t, store, "storetest-" + rand.Text()}) })
	}
}

type suite struct {
	*testing.T
	store     dedup.Store
	namespace string
}

func (s *suite) id(key string) dedup.ID {
	return dedup.ID{Namespace: s.namespace, Scope: "scope", Key: key}
}

func (s *suite) apply(ops ...dedup.Op) []dedup.Reply {
	s.Helper()
	replies, err := s.store.Apply(s.Context(), ops)
	for _, reply := range replies {
		if reply.Err != nil {
			err = reply.Err
		}
	}
	if err != nil || len(replies) != len(ops) {
		s.Errorf("Apply gave %d replies to %d operations, and the error %v", len(replies), len(ops), err)
		return make([]dedup.Reply, len(ops))
	}
	return replies
}

func (s *suite) mustApply(op dedup.Op) {
	s.Helper()
	if !s.apply(op)[0].Applied {
		s.Errorf("verb %d on %.40q did not apply", op.Verb, op.ID.Key)
	}
}

func (s *suite) read(id dedup.ID) dedup.Record {
	s.Helper()
	return s.apply(dedup.Op{Verb: dedup.Read, ID: id})[0].Record
}

func (s *suite) same(what string, got, want dedup.Record) {
	s.Helper()
	if got.State != want.State || got.Owner != want.Owner || !bytes.Equal(got.Data, want.Data) {
		s.Errorf("%s: the record is %v by %x with %.40q; want %v by %x with %.40q",
			what, got.State, got.Owner, got.Data, want.State, want.Owner, want.Data)
	}
}

// transitions tries every verb on every kind of record, alone and in one batch.
func transitions(s *suite) {
	old, fresh := []byte("old"), []byte("new")
	starts := []struct {
		name   string
		record dedup.Record
	}{
		{"absent", dedup.Record{}},
		{"expired", dedup.Record{}},
		{"our claim", dedup.Record{State: dedup.Claimed, Owner: ours, Data: old}},
		{"their claim", dedup.Record{State: dedup.Claimed, Owner: theirs, Data: old}},
		{"our result", dedup.Record{State: dedup.Done, Owner: ours, Data: old}},
		{"their result", dedup.Record{State: dedup.Done, Owner: theirs, Data: old}},
		{"bare done", dedup.Record{State: dedup.Done}},
	}
	verbs := []struct {
		name    string
		verb    dedup.Verb
		data    []byte
		applies string // for each start, in order
		leaves  dedup.Record
	}{
		{"Claim", dedup.Claim, fresh, "yyy----", dedup.Record{State: dedup.Claimed, Owner: ours, Data: fresh}},
		{"Renew", dedup.Renew, nil, "--y----", dedup.Record{State: dedup.Claimed, Owner: ours, Data: old}},
		{"Complete", dedup.Complete, fresh, "yyy-y--", dedup.Record{State: dedup.Done, Owner: ours, Data: fresh}},
		{"bare Complete", dedup.Complete, nil, "yyy-y-y", dedup.Record{State: dedup.Done}},
		{"Release", dedup.Release, nil, "--y----", dedup.Record{}},
		{"Read", dedup.Read, nil, "-------", dedup.Record{}},
		{"Forget", dedup.Forget, nil, "----yyy", dedup.Record{}},
	}

	for _, batched := range []bool{false, true} {
		var ops []dedup.Op
		for _, v := range verbs {
			for _, start := range starts {
				id := s.id(fmt.Sprintf("%s on %s, batched %v", v.name, start.name, batched))
				switch seed := (dedup.Op{ID: id, Owner: start.record.Owner, Data: start.record.Data, TTL: long / 2}); {
				case start.name == "expired":
					s.mustApply(dedup.Op{Verb: dedup.Claim, ID: id, Owner: ours, Data: old, TTL: time.Millisecond})
				case start.record.State == dedup.Claimed:
					seed.Verb = dedup.Claim
					s.mustApply(seed)
				case start.record.State == dedup.Done:
					seed.Verb = dedup.Complete
					if seed.Data == nil {
						seed.Owner = theirs
					}
					s.mustApply(seed)
				}
				ops = append(ops, dedup.Op{Verb: v.verb, ID: id, Owner: ours, Data: v.data, TTL: long})
			}
		}
		time.Sleep(brief)

		var replies []dedup.Reply
		if batched {
			replies = s.apply(ops...)
		} else {
			for _, op := range ops {
				replies = append(replies, s.apply(op)...)
			}
		}
		for i, op := range ops {
			v, want := verbs[i/len(starts)], starts[i%len(starts)].record
			applies, ttl := v.applies[i%len(starts)] == 'y', long/2
			if replies[i].Applied != applies {
				s.Errorf("%s: Applied is %v", op.ID.Key, replies[i].Applied)
			}
			if applies {
				want, ttl = v.leaves, long
			} else if op.Verb == dedup.Claim || op.Verb == dedup.Read {
				s.same(op.ID.Key+", in the reply", replies[i].Record, want)
			}
			got := s.read(op.ID)
			s.same(op.ID.Key+", afterwards", got, want)
			if want.State != dedup.Absent && (got.TTL > ttl || got.TTL < ttl-5*time.Minute) {
				s.Errorf("%s: the TTL is %v; want about %v", op.ID.Key, got.TTL, ttl)
			}
		}
	}
}

func expiry(s *suite) {
	for _, verb := range []dedup.Verb{dedup.Claim, dedup.Complete} {
		const ttl = 300 * time.Millisecond
		id, start := s.id(fmt.Sprint(verb)), time.Now()
		s.mustApply(dedup.Op{Verb: verb, ID: id, Owner: theirs, TTL: ttl, Data: []byte("old")})
		written := time.Now()
		for {
			asked := time.Now()
			if s.apply(dedup.Op{Verb: dedup.Claim, ID: id, Owner: ours, TTL: long})[0].Applied {
				break
			}
			if asked.Sub(written) > ttl+brief {
				s.Fatalf("a record outlived its TTL of %v", ttl)
			}
			time.Sleep(brief)
		}
		if lived := time.Since(start); lived < ttl-2*time.Millisecond {
			s.Errorf("a record with a TTL of %v lived for %v", ttl, lived)
		}
		s.same("after a takeover", s.read(id), dedup.Record{State: dedup.Claimed, Owner: ours})
	}
}

func distinctIDs(s *suite) {
	longKey := strings.Repeat("\xff", dedup.MaxKey-1)
	var ids []dedup.ID
	for _, key := range []string{
		"a", "A", "a ", " a", "a\x00", "a\x00b", "a\x00c", "á", "a\u0301", "\xff", "\xfe", "%FF", "%", "%25",
		"{a}", "{a}b", "*", "?", "a\r\n", "'; DROP TABLE t; --", `\`, `\\`, longKey + "a", longKey + "b",
	} {
		ids = append(ids, s.id(key))
	}
	for _, sep := range []string{"", ":", "%3A", "/", "\x00", "\x01"} {
		for _, parts := range [][3]string{
			{"n" + sep + "s", "", "k"}, {"n", "s" + sep, "k"}, {"n", "s", sep + "k1"},
			{"n", "s" + sep + "k", "1"}, {"n", sep + "s", "k2"}, {"n" + sep, "s", "k3"},
		} {
			ids = append(ids, dedup.ID{Namespace: s.namespace + parts[0], Scope: parts[1], Key: parts[2]})
		}
	}
	ids = append(ids, dedup.ID{
		Namespace: s.namespace + strings.Repeat("\xff", dedup.MaxName-len(s.namespace)),
		Scope:     strings.Repeat("\x00", dedup.MaxName), Key: longKey + "a",
	})

	for i, id := range ids {
		s.mustApply(dedup.Op{Verb: dedup.Complete, ID: id, Owner: dedup.Owner{1, byte(i)}, TTL: long, Data: []byte{byte(i)}})
	}
	for i, id := range ids {
		s.same(fmt.Sprintf("%.60q", id), s.read(id), dedup.Record{State: dedup.Done, Owner: dedup.Owner{1, byte(i)}, Data: []byte{byte(i)}})
	}
}

func data(s *suite) {
	largest := make([]byte, dedup.MaxResult+64)
	_, _ = rand.Read(largest)
	for i, data := range [][]byte{{0}, []byte("1"), []byte(" '\"\\\r\n "), largest[:4096], largest} {
		id := s.id(fmt.Sprint(i))
		s.mustApply(dedup.Op{Verb: dedup.Claim, ID: id, Owner: ours, TTL: long})
		s.mustApply(dedup.Op{Verb: dedup.Complete, ID: id, Owner: ours, TTL: long, Data: data})
		reply := s.apply(dedup.Op{Verb: dedup.Claim, ID: id, Owner: theirs, TTL: long})[0]
		s.same(fmt.Sprintf("%d bytes", len(data)), reply.Record, dedup.Record{State: dedup.Done, Owner: ours, Data: data})
		s.mustApply(dedup.Op{Verb: dedup.Forget, ID: id})
	}
}

func largeBatch(s *suite) {
	s.apply()
	ops := make([]dedup.Op, 512)
	for _, verb := range []dedup.Verb{dedup.Claim, dedup.Renew, dedup.Complete} {
		for i := range ops {
			key := fmt.Sprint(i * 7919 % len(ops))
			ops[i] = dedup.Op{Verb: verb, ID: s.id(key), Owner: ours, TTL: long, Data: []byte(key)}
		}
		for i, reply := range s.apply(ops...) {
			if !reply.Applied {
				s.Fatalf("verb %d did not apply to operation %d", verb, i)
			}
		}
	}
	for i := range ops {
		ops[i].Verb, ops[i].Owner = dedup.Claim, theirs
	}
	for i, reply := range s.apply(ops...) {
		s.same("reply "+fmt.Sprint(i), reply.Record, dedup.Record{State: dedup.Done, Owner: ours, Data: ops[i].Data})
	}
}

// oneWinner races claims within batches and between them, in opposite orders,
// on keys that are new and keys that have expired.
func oneWinner(s *suite) {
	const keys, callers = 40, 8
	for key := range keys / 2 {
		s.mustApply(dedup.Op{Verb: dedup.Claim, ID: s.id(fmt.Sprint(key * 2)), Owner: theirs, TTL: time.Millisecond})
	}
	time.Sleep(brief)

	var wins [keys]atomic.Int32
	var wg sync.WaitGroup
	for caller := range callers {
		wg.Go(func() {
			var ops []dedup.Op
			var of []int
			for i := range 2 * keys {
				key := i % keys
				if caller%2 == 1 {
					key = keys - 1 - key
				}
				owner := dedup.Owner{2, byte(caller), byte(i)}
				ops, of = append(ops, dedup.Op{Verb: dedup.Claim, ID: s.id(fmt.Sprint(key)), Owner: owner, TTL: long}), append(of, key)
			}
			for i, reply := range s.apply(ops...) {
				if reply.Applied {
					wins[of[i]].Add(1)
				} else if reply.Record.State != dedup.Claimed || reply.Record.Owner[0] != 2 {
					s.Errorf("a loser was shown a record that is %v by %x", reply.Record.State, reply.Record.Owner)
				}
			}
		})
	}
	wg.Wait()
	for key := range wins {
		if n := wins[key].Load(); n != 1 {
			s.Errorf("key %d was won %d times", key, n)
		}
	}
}
