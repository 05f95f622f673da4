package dedup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/watermilldedup/watermill-dedup/internal/stableid"
)

var errLockLost = Permanent(fmt.Errorf("%w: the work ran to its end, but another holder may have run beside it; check its effects before repeating it", ErrLeaseLost))

// Lock runs fn while holding the call's key under a renewed lease, and leaves
// no record. Scope defaults to "lock". A Guard's waiters are served in order.
// Inside fn, [StableKey] is that of ctx.
//
// Like any lease it cannot stop a paused holder from resuming: fn should heed
// its context. If fn succeeds although the lease was lost, Lock returns a
// permanent error that wraps [ErrLeaseLost].
//
// It returns [ErrBusy] if the key stays held for the whole wait, [ErrConflict]
// if [Guard.Do] has completed the same key, and Do's other errors.
func (g *Guard) Lock(ctx context.Context, call Call, fn func(ctx context.Context) error) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	call.Scope = cmp.Or(call.Scope, "lock")
	call.Fingerprint = nil
	a, err := g.begin(ctx, call, time.Now())
	if err != nil {
		return err
	}
	defer a.end()
	a.work.isLock = true

	letNextIn, err := g.lockQueues.awaitFront(a.id, &a.wait)
	if err != nil {
		return a.refuse(err)
	}
	defer letNextIn()
	if err := a.acquireLock(); err != nil {
		return err
	}
	// A holder that has lost its lease must not keep this process's waiters out.
	defer context.AfterFunc(&a.work, letNextIn)()

	if err := a.run(fn); err != nil {
		return err
	}
	defer a.release()
	if !a.heldThroughout() {
		a.reportLoss("a lock was lost while its holder ran")
		return errLockLost
	}
	return nil
}

// reservationTTL is how long a waiter that has died keeps others from a lock.
const reservationTTL = time.Second

// acquireLock claims a lock fairly among processes.
//
// A process that has just released a lock would always beat one that polls for
// it. So a waiter reserves the next turn, by claiming a second key, and nobody
// else claims the lock while that reservation stands. Exclusion rests on the
// lock's own claim alone.
func (a *attempt) acquireLock() error {
	a.wait.backOff = newLockBackOff(4 * time.Millisecond)
	reservation := a.op(Read, reservationTTL, nil)
	reservation.ID.Key = "next-" + stableid.UUID(a.id.Key)
	reserved := false
	done, err := a.acquire(func() error {
		reply, _ := a.guard.batcher.doUntil(a.wait.cancelled(), reservation)
		reservation.Verb = Claim // Only the first try goes without reserving.
		if reply.Applied && !reserved {
			reserved = true
			// The lock stands idle until this one waiter sees that it is free.
			a.wait.backOff = newLockBackOff(500 * time.Microsecond)
		}
		if reply.Record.State != Absent {
			return ErrBusy
		}
		return reply.Err
	})
	if reserved {
		reservation.Verb = Release
		a.guard.background(func() { a.guard.batcher.do(reservation) })
	}
	if done != nil {
		return a.refuse(fmt.Errorf("%w: it names completed work, not a lock", ErrConflict))
	}
	return err
}

// newLockBackOff gives pauses that grow slowly, or newcomers would win most reservations.
func newLockBackOff(first time.Duration) *backoff.ExponentialBackOff {
	return &backoff.ExponentialBackOff{InitialInterval: first, RandomizationFactor: 0.5, Multiplier: 1.03, MaxInterval: 100 * time.Millisecond}
}

// heldThroughout reports whether work that has ended had its claim all along.
// It reads the claim, because a release that does not apply may only be the
// repeat of one that did.
func (a *attempt) heldThroughout() bool {
	if errors.Is(a.lease.lost, ErrLeaseLost) {
		return false
	}
	inTime := time.Now().Before(a.lease.expires)
	reply := a.guard.batcher.do(a.op(Read, 0, nil))
	if reply.Err != nil {
		return inTime
	}
	return reply.Record.Owner == a.owner
}

// lockQueues lines up a Guard's callers for each lock. Only the one at the front
// asks the store.
type lockQueues struct {
	mu   sync.Mutex
	byID map[ID]*lockQueue
}

type lockQueue struct {
	front   chan struct{} // Go serves a channel's blocked senders in order.
	callers int
}

// awaitFront returns once the caller is at the front of id's queue, where it
// stays until it calls leave.
func (l *lockQueues) awaitFront(id ID, wait *waiter) (leave func(), err error) {
	queue := l.join(id)
	if err := wait.send(queue.front, ErrBusy); err != nil {
		l.quit(id)
		return nil, err
	}
	return sync.OnceFunc(func() {
		<-queue.front
		l.quit(id)
	}), nil
}

func (l *lockQueues) join(id ID) *lockQueue {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.byID == nil {
		l.byID = map[ID]*lockQueue{}
	}
	if l.byID[id] == nil {
		l.byID[id] = &lockQueue{front: make(chan struct{}, 1)}
	}
	l.byID[id].callers++
	return l.byID[id]
}

func (l *lockQueues) quit(id ID) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.byID[id].callers--
	if l.byID[id].callers == 0 {
		delete(l.byID, id)
	}
}
