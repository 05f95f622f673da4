// Package relay publishes the events of an outbox, and deletes them.
//
// A relay leases a topic, gives it one turn, and lets it go. No transaction is
// open meanwhile, so a relay that freezes holds nothing but leases, which run out.
//
// Order does not rest on the leases. Every turn starts at the topic's oldest
// event, and deletes only what was published. So two relays that both believe
// they hold a topic repeat events, but neither sends one ahead of its elders.
package relay

import (
	"context"
	"errors"
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/cenkalti/backoff/v5"
	"golang.org/x/sync/semaphore"

	"github.com/watermilldedup/watermill-dedup/internal/outboxdb"
	"github.com/watermilldedup/watermill-dedup/internal/sqldb"
)

const (
	// maxTurns is how many topics without a failure are relayed at once, and
	// maxRetries how many others. They are counted apart so that topics which
	// fail slowly never take the place of healthy ones.
	maxTurns   = 64
	maxRetries = 32
	// maxStatements is how many connections the turns use between them.
	maxStatements = 4
	// MaxConnections is those and the one by which a relay finds and leases topics.
	MaxConnections = maxStatements + 1
	// dueInterval is the least time between searches for due retries while those
	// keep failing. It bounds the load, and the log, of thousands of failing topics.
	dueInterval = 250 * time.Millisecond
	// stopGrace is how long a stopping relay waits for its publishes, and then
	// again to give its leases back.
	stopGrace = 2 * time.Second
)

// relay is the state of one call of Relay. Only that call's goroutine changes its
// fields; turns report to it through finished.
type relay struct {
	Config
	tables     *outboxdb.Tables
	owner      int64
	publisher  *boundedPublisher
	statements *semaphore.Weighted
	largeBytes *semaphore.Weighted

	inHand   map[string]*turn
	retries  int // It counts the turns in hand whose topics have failed before.
	finished chan *turn

	// A pass visits every topic in order, a page at a time.
	waiting    []string // These have been found, and not yet started.
	nextPage   string   // It is empty if the next page starts a new pass.
	searchTime time.Duration

	nextPass, nextDueCheck, nextRenewal time.Time
}

// Relay relays events until ctx ends.
func (o *Outbox) Relay(ctx context.Context, publisher message.Publisher) error {
	if publisher == nil {
		return errors.New("outbox: the publisher is nil")
	}
	r := &relay{
		Config: o.config, tables: o.tables, owner: sqldb.NewStamp(), publisher: newBoundedPublisher(publisher, o.config.PublishTimeout),
		statements: semaphore.NewWeighted(maxStatements), largeBytes: semaphore.NewWeighted(maxLargeBytes),
		inHand: map[string]*turn{}, finished: make(chan *turn, maxTurns+maxRetries),
	}
	work, abort := context.WithCancel(context.WithoutCancel(ctx))
	defer abort()
	defer context.AfterFunc(ctx, func() { time.AfterFunc(stopGrace, abort) })()

	outage := &backoff.ExponentialBackOff{InitialInterval: 100 * time.Millisecond, RandomizationFactor: 0.5, Multiplier: 2, MaxInterval: 3 * time.Second}
	for ctx.Err() == nil {
		err := r.step(ctx, work)
		if err == nil {
			outage.Reset()
		} else if ctx.Err() == nil {
			r.Logger.Warn("dedup: the outbox's relay cannot use the database, and will try again", "error", err)
			select {
			case <-time.After(outage.NextBackOff()):
			case <-ctx.Done():
			}
		}
	}
	r.stop(ctx)
	return nil
}

// step does what is due, and then waits until there is more to do. Claims and
// turns run under work, which outlives ctx by the grace.
func (r *relay) step(ctx, work context.Context) error {
	if err := r.renew(work); err != nil {
		return err
	}
	if err := r.startDue(ctx, work); err != nil {
		return err
	}
	if err := r.startNew(ctx, work); err != nil {
		return err
	}
	select {
	case first := <-r.finished:
		ended := []*turn{first}
		for len(r.finished) > 0 {
			ended = append(ended, <-r.finished)
		}
		return r.settle(work, ended)
	case <-time.After(r.idleFor()):
	case <-ctx.Done():
	}
	return nil
}

// room returns how many more turns may start for topics without a failure.
func (r *relay) room() int { return maxTurns - (len(r.inHand) - r.retries) }

func (r *relay) idleFor() time.Duration {
	idle := time.Until(r.nextDueCheck)
	if len(r.inHand) > 0 {
		idle = min(idle, time.Until(r.nextRenewal))
	}
	if r.room() == 0 {
		return idle
	}
	if len(r.waiting) > 0 || r.nextPage != "" {
		return 0
	}
	return min(idle, time.Until(r.nextPass))
}

// renew extends the leases in hand. With none, it makes sure that an empty outbox
// is not that of an old primary.
func (r *relay) renew(ctx context.Context) error {
	if time.Now().Before(r.nextRenewal) {
		return nil
	}
	r.nextRenewal = time.Now().Add(r.Lease / 4)
	if len(r.inHand) == 0 {
		return r.tables.CheckPrimary(ctx)
	}
	return r.tables.Renew(ctx, r.owner, slices.Sorted(maps.Keys(r.inHand)), r.Lease)
}

// startDue starts topics whose pause after a failure is over, or whose relay has
// vanished, beginning with those that have waited longest.
func (r *relay) startDue(ctx, work context.Context) error {
	if time.Now().Before(r.nextDueCheck) {
		return nil
	}
	r.nextDueCheck = time.Now().Add(max(dueInterval, r.PollInterval))
	// The limit leaves room for every topic that is passed over below.
	due, err := r.tables.Due(ctx, maxTurns+2*maxRetries+maxAbandoned)
	if err != nil {
		return err
	}
	var turns []*turn
	for _, lease := range due {
		if r.retries+len(turns) < maxRetries && r.mayStart(lease.Topic) {
			turns = append(turns, &turn{relay: r, topic: lease.Topic, retry: true, failures: lease.Failures})
		}
	}
	return r.start(ctx, work, turns)
}

// startNew starts topics that have events and no lease.
func (r *relay) startNew(ctx, work context.Context) error {
	if len(r.waiting) == 0 && r.room() > 0 && (r.nextPage != "" || !time.Now().Before(r.nextPass)) {
		if err := r.search(ctx); err != nil {
			return err
		}
	}
	var turns []*turn
	for len(r.waiting) > 0 && len(turns) < r.room() {
		if topic := r.waiting[0]; r.mayStart(topic) {
			turns = append(turns, &turn{relay: r, topic: topic})
		}
		r.waiting = r.waiting[1:]
	}
	return r.start(ctx, work, turns)
}

func (r *relay) mayStart(topic string) bool {
	return r.inHand[topic] == nil && r.publisher.accepts(topic)
}

// search reads the next page of topics.
func (r *relay) search(ctx context.Context) error {
	began := time.Now()
	topics, next, err := r.tables.Unleased(ctx, r.nextPage)
	if err != nil {
		return err
	}
	// Replicas that read the same page would otherwise race for the same topics.
	rand.Shuffle(len(topics), func(i, j int) { topics[i], topics[j] = topics[j], topics[i] })
	r.waiting, r.nextPage = topics, next
	r.searchTime += time.Since(began)
	if next == "" {
		// Resting as long as the pass took keeps thousands of failing topics from
		// having a connection to themselves. The cap is for a pass that met a stall.
		r.nextPass = time.Now().Add(max(r.PollInterval, min(r.searchTime, time.Second)))
		r.searchTime = 0
	}
	return nil
}

// start asks for the turns' leases, and runs them. A turn whose lease went to
// another relay finds no events.
func (r *relay) start(ctx, work context.Context, turns []*turn) error {
	topics := make([]string, len(turns))
	for i, t := range turns {
		topics[i] = t.topic
	}
	if err := r.tables.Claim(work, r.owner, topics, r.Lease); err != nil {
		return err
	}
	for _, t := range turns {
		r.inHand[t.topic] = t
		if t.retry {
			r.retries++
		}
		go func() {
			t.err = t.run(work, ctx.Done())
			r.finished <- t
		}()
	}
	return nil
}

// settle gives back the leases of turns that have ended. If it fails, they run out.
func (r *relay) settle(ctx context.Context, ended []*turn) error {
	var released []string
	var failed []*turn
	for _, t := range ended {
		delete(r.inHand, t.topic)
		if t.retry {
			r.retries--
		}
		if t.retry && t.err == nil {
			r.nextDueCheck = time.Time{} // An outage may be over, with many topics due.
		}
		if t.more {
			r.nextPass = time.Time{}
		}
		if t.err == nil {
			released = append(released, t.topic)
		} else {
			failed = append(failed, t)
		}
	}
	if err := r.tables.Release(ctx, r.owner, released); err != nil {
		return err
	}
	for _, t := range failed {
		pause := r.pauseAfter(t.failures + 1)
		r.Logger.Error("dedup: the outbox cannot relay a topic, and will try again",
			"topic", t.topic, "event", t.eventID, "failures", t.failures+1, "pause", pause, "error", t.err)
		if err := r.tables.Fail(ctx, r.owner, outboxdb.Lease{Topic: t.topic, Failures: t.failures + 1}, pause, t.err.Error()); err != nil {
			return err
		}
	}
	return nil
}

// pauseAfter doubles with each failure. The count is kept in the database, as
// any relay may make the next try.
func (r *relay) pauseAfter(failures int64) time.Duration {
	return min(100*time.Millisecond<<min(failures-1, 30), r.MaxRetryDelay)
}

// stop waits for the turns in hand, which the end of the grace cuts short.
func (r *relay) stop(ctx context.Context) {
	var ended []*turn
	for range r.inHand {
		ended = append(ended, <-r.finished)
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), stopGrace)
	defer cancel()
	if err := r.settle(ctx, ended); err != nil {
		r.Logger.Warn("dedup: the outbox's relay cannot give back its topics; others take them when its leases run out", "error", err)
	}
}
