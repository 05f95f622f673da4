// Package history checks that a store's concurrent histories are linearizable.
package history

import (
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/anishathalye/porcupine"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

const (
	clients       = 6
	callsEach     = 120
	callsPerKey   = 12 // keys change often, which keeps each one's history short
	callsPerFault = 60
)

// state is the model's record. It is written apart from the stores' own rules.
type state struct {
	state dedup.State
	owner dedup.Owner
	data  string
}

func step(s state, op dedup.Op) (next state, applied bool) {
	mine := s.state == dedup.Claimed && s.owner == op.Owner
	switch {
	case op.Verb == dedup.Claim && (s.state == dedup.Absent || mine):
		return state{dedup.Claimed, op.Owner, string(op.Data)}, true
	case op.Verb == dedup.Renew && mine:
		return s, true
	case op.Verb == dedup.Release && mine, op.Verb == dedup.Forget && s.state == dedup.Done:
		return state{}, true
	case op.Verb == dedup.Complete && op.Data != nil && (s.state == dedup.Absent || s.owner == op.Owner):
		return state{dedup.Done, op.Owner, string(op.Data)}, true
	case op.Verb == dedup.Complete && op.Data == nil && (s.state == dedup.Absent || s.owner == op.Owner || s == state{state: dedup.Done}):
		return state{state: dedup.Done}, true
	}
	return s, false
}

// An operation that failed may have happened, at any later time, or never.
var model = porcupine.NondeterministicModel{
	Partition: func(all []porcupine.Operation) (parts [][]porcupine.Operation) {
		byID := map[dedup.ID][]porcupine.Operation{}
		for _, operation := range all {
			op, _ := operation.Input.(dedup.Op)
			byID[op.ID] = append(byID[op.ID], operation)
		}
		for _, part := range byID {
			parts = append(parts, part)
		}
		return parts
	},
	Init: func() []any { return []any{state{}} },
	Step: func(current, input, output any) []any {
		s, _ := current.(state)
		op, _ := input.(dedup.Op)
		reply, _ := output.(dedup.Reply)
		next, applied := step(s, op)
		shown := state{reply.Record.State, reply.Record.Owner, string(reply.Record.Data)}
		switch {
		case reply.Err != nil:
			return []any{s, next}
		case reply.Applied != applied, !applied && (op.Verb == dedup.Claim || op.Verb == dedup.Read) && shown != s:
			return nil
		}
		return []any{next}
	},
}

// Check runs random batches from several clients, calling fault now and then if
// it is not nil, and fails t unless some order of the operations explains every
// reply. The store's client must not resend by itself, which would be a second
// operation that the history does not show.
func Check(t *testing.T, store dedup.Store, fault func()) {
	t.Helper()
	namespace, start := testenv.Name(t), time.Now()
	var mu sync.Mutex
	var operations []porcupine.Operation
	var calls, failed atomic.Int64
	var wg sync.WaitGroup
	for client := range clients {
		wg.Go(func() {
			dice := rand.New(rand.NewPCG(1, uint64(client)))
			for range callsEach {
				n := calls.Add(1)
				if fault != nil && n%callsPerFault == 0 {
					fault()
				}
				ops := randomOps(dice, namespace, n)
				ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
				called := time.Since(start)
				replies, err := store.Apply(ctx, ops)
				returned := time.Since(start)
				cancel()

				mu.Lock()
				for i, op := range ops {
					reply, end := dedup.Reply{Err: err}, int64(returned)
					if err == nil {
						reply = replies[i]
					}
					if reply.Err != nil {
						end = math.MaxInt64
						failed.Add(1)
					}
					operations = append(operations, porcupine.Operation{ClientId: client, Input: op, Call: int64(called), Output: reply, Return: end})
				}
				mu.Unlock()
			}
		})
	}
	wg.Wait()

	if n := int(failed.Load()); n > len(operations)/2 || (fault == nil) != (n == 0) {
		t.Errorf("%d of %d operations failed, with faults %v", n, len(operations), fault != nil)
	}
	if result := porcupine.CheckOperationsTimeout(model.ToModel(), operations, time.Minute); result != porcupine.Ok {
		t.Errorf("the history of %d operations is not shown to be linearizable: %s", len(operations), result)
	}
}

func randomOps(dice *rand.Rand, namespace string, call int64) []dedup.Op {
	verbs := []dedup.Verb{dedup.Claim, dedup.Claim, dedup.Claim, dedup.Renew, dedup.Complete, dedup.Complete, dedup.Release, dedup.Read, dedup.Forget}
	ops := make([]dedup.Op, 1+dice.IntN(3))
	for i := range ops {
		ops[i] = dedup.Op{
			Verb:  verbs[dice.IntN(len(verbs))],
			ID:    dedup.ID{Namespace: namespace, Key: fmt.Sprint(call/callsPerKey, "-", dice.IntN(2))},
			Owner: dedup.Owner{byte(1 + dice.IntN(3))},
			TTL:   time.Hour,
		}
		if dice.IntN(3) > 0 {
			ops[i].Data = fmt.Append(nil, call, i)
		}
	}
	return ops
}
