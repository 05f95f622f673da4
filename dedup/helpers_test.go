package dedup_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/ThreeDotsLabs/watermill/message"
	"go.uber.org/goleak"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/memstore"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var errBoom = errors.New("boom")

// faulty is a memstore, reached through the batcher, that can be made to fail.
// The same faults are run against real servers in test/faults.
type faulty struct {
	store   dedup.Store
	before  atomic.Pointer[func(dedup.Op) error]
	after   atomic.Pointer[func(dedup.Op) error]
	calls   atomic.Int64
	largest atomic.Int64
}

func (f *faulty) Apply(ctx context.Context, ops []dedup.Op) ([]dedup.Reply, error) {
	f.calls.Add(1)
	f.largest.Store(max(f.largest.Load(), int64(len(ops))))
	if err := consult(f.before.Load(), ops); err != nil {
		return nil, err
	}
	replies, err := f.store.Apply(ctx, ops)
	return replies, errors.Join(err, consult(f.after.Load(), ops))
}

func consult(hook *func(dedup.Op) error, ops []dedup.Op) error {
	for i := 0; hook != nil && i < len(ops); i++ {
		if err := (*hook)(ops[i]); err != nil {
			return err
		}
	}
	return nil
}

func (f *faulty) hook(fn func(dedup.Op) error) { f.before.Store(&fn) }
func (f *faulty) heal()                        { f.before.Store(nil) }

// fail fails the given verbs, or all of them.
func (f *faulty) fail(verbs ...dedup.Verb) {
	f.hook(func(op dedup.Op) error {
		for _, verb := range verbs {
			if op.Verb == verb {
				return errBoom
			}
		}
		if len(verbs) == 0 {
			return errBoom
		}
		return nil
	})
}

type rig struct {
	*testenv.Guard
	store  *faulty
	ledger testenv.Ledger
	tries  testenv.Ledger
}

// simulate runs test on a simulated clock, so that default leases and waits take no time.
func simulate(t *testing.T, config dedup.Config, test func(*testing.T, *rig)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		store := &faulty{store: memstore.New(memstore.Config{})}
		config.Namespace = "test"
		test(t, &rig{Guard: testenv.NewGuard(t, store, config), store: store})
	})
}

// effect is a handler that succeeds.
func (r *rig) effect(msg *message.Message) ([]*message.Message, error) {
	r.ledger.Add(msg.UUID)
	return nil, nil
}

func (r *rig) state(t *testing.T, key string) dedup.State {
	t.Helper()
	replies, _ := r.store.store.Apply(t.Context(), []dedup.Op{{Verb: dedup.Read, ID: dedup.ID{Namespace: "test", Key: key}}})
	return replies[0].Record.State
}

// hold claims key until the returned function is called with the work's error.
func (r *rig) hold(t *testing.T, key string) (finish func(error)) {
	result := make(chan error)
	go func() {
		_, _ = r.Do(t.Context(), dedup.Call{Key: key}, func(context.Context) ([]byte, error) { return nil, <-result })
	}()
	synctest.Wait()
	return func(err error) {
		result <- err
		synctest.Wait()
	}
}

func newMessage(id string) *message.Message { return message.NewMessage(id, []byte("payload")) }

func returning(data string) func(context.Context) ([]byte, error) {
	return func(context.Context) ([]byte, error) { return []byte(data), nil }
}
