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
// lease.go renews; middleware.go turns the results into acks and nacks, and
// outputs.go adds a step for messages that a handler returns.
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
}

// begin starts an attempt. Unless it returns an error, end must follow.
func (g *Guard) begin(ctx context.Context, call Call) (*attempt, error) {
	a := &attempt{
		guard:     g,
		ctx:       ctx,
		id:        ID{Namespace: g.config.Namespace, Scope: call.Scope, Key: call.Key},
		owner:     newOwner(),
		sum:       record.SumOf(call.Fingerprint),
		retention: cmp.Or(call.Retention, g.config.Retention),
		began:     time.Now(),
	}
	a.work.attempt = a
	a.lease.ttl = cmp.Or(call.Lease, g.config.Lease)
	a.wait = waiter{ctx: ctx, closing: g.closing, began: a.began, forOwner: cmp.Or(call.Wait, g.config.Wait)}
	if err := cmp.Or(a.id.Validate(), Permanent(validateTTLs(a.lease.ttl, a.retention))); err != nil {
		return nil, a.refuse(err)
	}
	if !g.enter() {
		return nil, a.refuse(ErrClosed)
	}
	return a, nil
}

func (a *attempt) end() {
	a.work.close()
	a.guard.leave()
}

// finished is a done record.
type finished struct {
	record.Body
	owner Owner
}

// acquire returns nil once the attempt holds the claim, or the record if the
// work is already done.
func (a *attempt) acquire() (*finished, error) {
	if data, ok := a.guard.cache.get(a.id); ok {
		return a.judge(Record{State: Done, Data: data})
	}
	unsure := false // whether a claim of ours may have landed unanswered
	for {
		sent := time.Now()
		claim := a.op(Claim, a.lease.ttl, record.Body{Sum: a.sum}.Encode())
		reply, late := a.guard.batcher.doUntil(a.wait.cancelled(), claim)

		var obstacle error
		switch {
		case reply.Applied && time.Since(sent) < a.lease.ttl/2:
			a.lease.expires = sent.Add(a.lease.ttl)
			a.report(Started, time.Since(a.began), nil)
			return nil, nil
		case reply.Applied:
			unsure, obstacle = true, fmt.Errorf("%w: its answer took most of the lease", ErrUnavailable)
		case errors.Is(reply.Err, ErrCorrupt):
			return nil, a.refuse(reply.Err)
		case reply.Err != nil:
			unsure, obstacle = true, reply.Err
		default:
			if done, err := a.judge(reply.Record); done != nil || err != nil {
				return done, err
			}
			obstacle = ErrBusy
		}

		if err := a.wait.pause(obstacle); err != nil {
			if unsure {
				a.withdraw(late)
			}
			return nil, a.refuse(err)
		}
	}
}

// judge reads a record that is not ours. It returns neither a record nor an
// error for a live claim on the same content.
func (a *attempt) judge(found Record) (*finished, error) {
	body, err := record.Decode(found.Data)
	switch {
	case err != nil:
		return nil, a.refuse(fmt.Errorf("%w: %w", ErrCorrupt, err))
	case a.sum.Differs(body.Sum):
		return nil, a.refuse(ErrConflict)
	case found.State == Done:
		return &finished{Body: body, owner: found.Owner}, nil
	}
	return nil, nil
}

// withdraw takes back, without delaying the caller, a claim that may have landed.
func (a *attempt) withdraw(late *ticket) {
	a.guard.background(func() {
		if late != nil {
			late.wait()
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
		if lost != nil && !errors.Is(err, lost) {
			err = fmt.Errorf("%w: %w", lost, err)
		}
		a.release()
		a.report(Failed, ran, err)
	}()
	return work(&a.work)
}

// release gives the key back. If the store cannot be reached, the claim expires.
func (a *attempt) release() {
	a.persist(a.op(Release, 0, nil), time.Now().Add(min(time.Until(a.lease.expires), storeTimeout)))
}

// complete records the work as done, trying for as long as the lease lasts.
// The work has happened either way, so a failure is reported, not returned.
func (a *attempt) complete(kind record.Kind, payload []byte) {
	data := record.Body{Sum: a.sum, Kind: kind, Payload: payload}.Encode()
	sent := time.Now()
	reply := a.persist(a.op(Complete, a.retention, data), a.lease.expires)
	switch {
	case reply.Err != nil:
		a.alarm(Unrecorded, "completion was not stored; a duplicate would run again", reply.Err)
	case !reply.Applied:
		a.reportLoss("another owner took the key while the handler ran")
	case time.Now().After(a.lease.expires):
		a.reportLoss("completion was stored after the lease had ended; another owner may have run meanwhile")
	case kind != record.Outputs:
		a.guard.cache.put(a.id, data, sent.Add(a.retention))
	}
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

// refuse reports why the work will not run, and returns err.
func (a *attempt) refuse(err error) error {
	outcome := Unavailable
	switch {
	case errors.Is(err, ErrBusy):
		outcome = Busy
	case errors.Is(err, ErrConflict):
		outcome = Conflict
	case IsPermanent(err):
		outcome = Rejected
	}
	a.report(outcome, time.Since(a.began), err)
	return err
}

func (a *attempt) report(outcome Outcome, took time.Duration, err error) {
	a.guard.Observe(a.ctx, Event{ID: a.id, Outcome: outcome, Duration: took, Err: err})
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
