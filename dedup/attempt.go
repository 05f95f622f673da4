package dedup

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/watermilldedup/watermill-dedup/internal/record"
	"github.com/watermilldedup/watermill-dedup/internal/usercode"
)

// attempt is one try at one unit of work, and this file is the state machine.
// Every interface takes the same steps:
//
//	begin     check the call
//	acquire   claim the key, or find it done, waiting if need be
//	run       run the work under a renewed lease; release the key if it fails
//	complete  record that it is done
//	end       let go
//
// lease.go renews, completions.go keeps what the store could not record, and
// outputs.go adds a step for messages that a handler returns. ahead.go joins one
// message's completion to the next one's claim.
type attempt struct {
	guard     *Guard
	ctx       context.Context // the caller's
	id        ID
	owner     Owner
	sum       record.Sum // of the content; zero if it is not compared
	retention time.Duration
	began     time.Time
	wait      waiter
	lease     lease
	work      workContext
	ahead     *claimAhead // set if its subscriber tells of the next message
}

// begin starts an attempt at work that arrived at began. Unless it returns an
// error, end must follow.
func (g *Guard) begin(ctx context.Context, call Call, began time.Time) (*attempt, error) {
	a := &attempt{
		guard:     g,
		ctx:       ctx,
		id:        ID{Namespace: g.config.Namespace, Scope: call.Scope, Key: call.Key},
		owner:     newOwner(),
		sum:       record.SumOf(call.Fingerprint),
		retention: cmp.Or(call.Retention, g.config.Retention),
		began:     began,
	}
	a.work.attempt = a
	a.lease.ttl = cmp.Or(call.Lease, g.config.Lease)
	a.wait = waiter{ctx: ctx, closing: g.closing, began: a.began, forOwner: cmp.Or(call.Wait, g.config.Wait)}
	if err := cmp.Or(a.id.Validate(), Permanent(validateTTLs(a.lease.ttl, a.retention))); err != nil {
		return nil, a.refuse(err)
	}
	if !g.active.enter() {
		return nil, a.refuse(ErrClosed)
	}
	return a, nil
}

func (a *attempt) end() {
	a.work.close()
	a.guard.active.leave()
}

// doneRecord is the record of work that has been completed.
type doneRecord struct {
	record.Body
	owner Owner
}

// acquire returns nil once the attempt holds the claim, or the record if the
// work is already done. If mayClaim is set, it can put off each try with an error.
func (a *attempt) acquire(mayClaim func() error) (*doneRecord, error) {
	if data, ok := a.guard.cache.get(a.id); ok {
		done, err := a.judge(Record{State: Done, Data: data})
		return done, a.refuse(err)
	}
	var doubt doubtfulClaim
	for {
		var done *doneRecord
		var err error
		if mayClaim != nil {
			err = mayClaim()
		}
		if err == nil {
			done, err = a.claim(&doubt)
		}
		if err == nil {
			return done, nil
		}
		if !IsPermanent(err) {
			err = a.wait.pause(err)
		}
		if err != nil {
			a.withdraw(doubt)
			return nil, a.refuse(err)
		}
	}
}

// doubtfulClaim notes that a claim of ours may be in the store, although we
// cannot use it.
type doubtfulClaim struct {
	exists   bool
	inFlight *ticket // set if the store has yet to answer
}

// claim tries once. It returns neither a record nor an error if it has won.
func (a *attempt) claim(doubt *doubtfulClaim) (*doneRecord, error) {
	cancelled := a.wait.cancelled()
	a.guard.completions.beforeClaim(cancelled)
	sent := time.Now()
	reply := Reply{Applied: true}
	var inFlight *ticket
	if won := a.ahead.take(a.id); won != nil {
		a.owner = won.op.Owner
		sent = won.sent
	} else {
		reply, inFlight = a.guard.batcher.doUntil(cancelled, a.op(Claim, a.lease.ttl, record.Body{Sum: a.sum}.Encode()))
	}
	if reply.Applied {
		a.guard.completions.afterClaim(cancelled)
	}
	took := time.Since(sent)
	switch {
	case errors.Is(reply.Err, ErrCorrupt):
		return nil, reply.Err
	case reply.Err != nil:
		*doubt = doubtfulClaim{exists: true, inFlight: inFlight}
		return nil, reply.Err
	case !reply.Applied:
		return a.judge(reply.Record)
	case took >= a.lease.ttl/2:
		*doubt = doubtfulClaim{exists: true}
		return nil, fmt.Errorf("%w: its answer took most of the lease", ErrUnavailable)
	}
	a.lease.started = sent.Add(took)
	a.lease.expires = sent.Add(a.lease.ttl)
	if earlier := a.guard.completions.find(a.id); earlier != nil {
		return a.recordEarlierRun(earlier)
	}
	a.report(Started, a.lease.started.Sub(a.began), nil)
	return nil, nil
}

// judge reads a record that is not ours. A live claim on the same content is ErrBusy.
func (a *attempt) judge(found Record) (*doneRecord, error) {
	body, err := record.Decode(found.Data)
	switch {
	case err != nil:
		return nil, fmt.Errorf("%w: %w", ErrCorrupt, err)
	case a.sum.Differs(body.Sum):
		return nil, ErrConflict
	case found.State != Done:
		return nil, ErrBusy
	}
	return &doneRecord{Body: body, owner: found.Owner}, nil
}

// recordEarlierRun is for a claim that was won only because the store missed a
// completion of this Guard's. It spends the claim on storing that completion.
func (a *attempt) recordEarlierRun(earlier *completion) (*doneRecord, error) {
	reply := a.guard.batcher.do(a.op(Complete, earlier.ttl(), earlier.data))
	if reply.Applied {
		a.guard.completions.remove(earlier)
	} else {
		a.release()
	}
	if !reply.Applied && record.KindOf(earlier.data) == record.Outputs {
		return nil, cmp.Or(reply.Err, ErrBusy) // Outputs are published only from the store.
	}
	return a.judge(Record{State: Done, Owner: a.owner, Data: earlier.data})
}

// withdraw takes back a doubtful claim, without delaying the caller.
func (a *attempt) withdraw(doubt doubtfulClaim) {
	if !doubt.exists {
		return
	}
	a.guard.background(func() {
		if doubt.inFlight != nil {
			doubt.inFlight.wait()
		}
		a.guard.batcher.do(a.op(Release, 0, nil))
	})
}

// errUnfinished stands for work that left by a panic or runtime.Goexit.
var errUnfinished = errors.New("dedup: the handler panicked")

// run runs work while renewing the lease. If work fails or panics, the claim
// is released before run returns.
func (a *attempt) run(work func(context.Context) error) (err error) {
	a.startRenewing()
	err = errUnfinished
	defer func() {
		ran, lost := a.stopRenewing()
		if err == nil {
			a.report(Handled, ran, nil)
			return
		}
		err = withLoss(err, lost)
		a.release()
		a.report(Failed, ran, err)
	}()
	return usercode.Error(work(&a.work))
}

// withLoss adds to err why the work was cancelled, if it was. Work that lost its
// lease to the store spends no attempt, but keeps the delay that it asked for.
func withLoss(err, lost error) error {
	if lost == nil || errors.Is(err, lost) {
		return err
	}
	both, verdict := fmt.Errorf("%w: %w", lost, err), VerdictOf(err)
	switch {
	case verdict.Kind == VerdictPermanent:
		return Permanent(both)
	case verdict.Delay > 0 && errors.Is(lost, ErrLeaseLost):
		return Defer(both, verdict.Delay)
	}
	return both
}

// release gives the key back. If the store cannot be reached, the claim expires.
func (a *attempt) release() {
	a.persist(a.op(Release, 0, nil), time.Now().Add(min(time.Until(a.lease.expires), storeTimeout)))
}

// complete records the work as done, trying for as long as the lease lasts, and
// reports whether it did. The work has happened either way, so there is no error.
func (a *attempt) complete(kind record.Kind, payload []byte) (stored bool) {
	data := record.Body{Sum: a.sum, Kind: kind, Payload: payload}.Encode()
	reply := a.record(a.op(Complete, a.retention, data), a.lease.expires)
	switch {
	case reply.Err != nil:
		a.alarm(Unrecorded, "completion was not stored; until it is, a duplicate could run in another process", reply.Err)
	case !reply.Applied:
		a.reportLoss("another owner took the key while the handler ran")
	case time.Until(a.lease.expires) < 0:
		a.reportLoss("completion was stored after the lease had ended; another owner may have run meanwhile")
	case kind != record.Outputs:
		// The store's retention began after the work ended, so the cache never outlasts it.
		a.guard.cache.put(a.id, data, a.lease.stopped.Add(a.retention))
	}
	return reply.Applied
}

// record persists a Complete. The Guard remembers it until the store has it.
func (a *attempt) record(op Op, deadline time.Time) Reply {
	// With plenty of the lease left, even a call that hangs ends in time to remember
	// it afterwards. That spares the usual message the bookkeeping.
	if time.Until(a.lease.expires) > 3*storeTimeout && a.guard.completions.find(op.ID) == nil {
		if reply := a.ahead.complete(a, op); reply.Applied {
			return reply
		}
	}
	c := a.guard.completions.add(op)
	reply := a.persist(op, deadline)
	if reply.Applied {
		a.guard.completions.remove(c)
	} else {
		a.guard.completions.keep(c)
	}
	return reply
}

// persist performs op at least once, and again on failure until the
// deadline. It outlives the caller's context.
func (a *attempt) persist(op Op, deadline time.Time) Reply {
	reply := a.guard.batcher.do(op)
	if errors.Is(reply.Err, ErrUnavailable) && time.Now().Before(deadline) {
		reply, _ = backoff.Retry(context.Background(), func() (Reply, error) {
			reply := a.guard.batcher.do(op)
			return reply, reply.Err
		}, backoff.WithBackOff(newBackOff()), backoff.WithMaxElapsedTime(max(time.Until(deadline), 1)))
	}
	return reply
}

func (a *attempt) op(verb Verb, ttl time.Duration, data []byte) Op {
	return Op{Verb: verb, ID: a.id, Owner: a.owner, TTL: ttl, Data: data}
}

func (a *attempt) refuse(err error) error { return a.guard.layer.Refuse(a.ctx, a.id, a.began, err) }

func (a *attempt) report(outcome Outcome, took time.Duration, err error) {
	if a.guard.layer.observed() {
		a.guard.Observe(a.ctx, Event{ID: a.id, Outcome: outcome, Duration: took, Err: err})
	}
}

// alarm reports and logs something that may lead to a second run.
func (a *attempt) alarm(outcome Outcome, text string, err error) {
	a.guard.config.Logger.ErrorContext(a.ctx, "dedup: "+text,
		"namespace", a.id.Namespace, "scope", a.id.Scope, "key", a.id.Key, "error", err)
	a.report(outcome, 0, err)
}

func newOwner() (owner Owner) {
	binary.LittleEndian.PutUint64(owner[:8], rand.Uint64()|1)
	binary.LittleEndian.PutUint64(owner[8:], rand.Uint64())
	return owner
}
