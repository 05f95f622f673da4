package redisstore

import (
	"context"
	_ "embed"
	"fmt"
	"slices"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/rediskey"
)

// Looking in buckets is slower than a plain SET, so a store without Config.Compact
// looks only while its namespace has a notice, which is a key in Redis. Two rules make
// that safe. A compact store fills buckets only under a notice that has been up for
// noticePeriod, and that outlasts the entries. Any other store trusts that a key is
// absent only within noticePeriod of having seen no notice.
const (
	noticePeriod = 500 * time.Millisecond // Releases that run side by side must agree on this.
	lookEvery    = 100 * time.Millisecond
	// askAgainAfter follows a look that found a notice, and a look or post that failed. Consulting
	// buckets is always safe, and spares a Cluster's other nodes the wait for one that is down.
	askAgainAfter = 5 * time.Second
	// repostEvery bounds how long a notice stays away if Redis has lost it.
	repostEvery = time.Second
	// noticeMargin is how long a notice outlasts the entries that it was posted for.
	noticeMargin = 10 * time.Second
	// patientTTL is the shortest lease that can spare a noticePeriod.
	patientTTL = 10 * noticePeriod
)

//go:embed notice.lua
var noticeSource string

var noticeScript = redis.NewScript(noticeSource)

// notice is what a store last learned about a namespace's notice.
type notice struct {
	asked   time.Time // from before the request
	nextAsk time.Time // it neither looks nor posts before this

	// This is for a store that is not compact.
	absent bool

	// These are for one that is.
	ripe   time.Time     // when buckets may be filled
	covers time.Duration // the longest retention that it was posted for
}

// rulesOutBuckets reports whether Redis can have had no buckets up to this moment.
func (n notice) rulesOutBuckets() bool { return n.absent && time.Since(n.asked) < noticePeriod }

// announce keeps a compact store's notice up, and returns what steps may do under it.
func (c *compactor) announce(ctx context.Context, steps []step) (bucketUse, error) {
	namespace := steps[0].op.ID.Namespace
	known, started := c.notices.Get(namespace)
	var retention time.Duration
	writes, patient := false, true
	for _, step := range steps {
		op := step.op
		bare := bareCompletion(op)
		if bare {
			retention = max(retention, op.TTL)
		}
		if bare || op.Verb == dedup.Claim {
			writes = true
			patient = patient && op.TTL >= patientTTL
		}
	}

	switch {
	case !started && writes:
		first, err := c.post(ctx, namespace, retention)
		if err != nil {
			return 0, fmt.Errorf("redisstore: starting Config.Compact, which needs GETRANGE, SETRANGE and TIME: %w", err)
		}
		c.probe.Do(func() { c.probeServers(ctx, namespace) })
		if patient { // One pause, before any work has begun, makes even the first keys compact.
			select {
			case <-time.After(time.Until(first.ripe)):
			case <-ctx.Done():
			}
		}
		known = first
		c.notices.Add(namespace, known)
	case time.Now().Before(known.nextAsk):
		return consultBuckets, nil // A key of its own needs no notice.
	case retention > known.covers, retention > 0 && time.Since(known.asked) > repostEvery:
		// If Redis has lost the notice, the new one must outlast the earlier entries too.
		fresh, err := c.post(ctx, namespace, max(retention, known.covers))
		if err != nil {
			known.nextAsk = time.Now().Add(askAgainAfter)
			c.notices.Add(namespace, known)
			return consultBuckets, nil
		}
		known = fresh
		c.notices.Add(namespace, known)
	}
	if known.asked.IsZero() || time.Now().Before(known.ripe) {
		return consultBuckets, nil
	}
	return fillBuckets, nil
}

func (c *compactor) post(ctx context.Context, namespace string, retention time.Duration) (notice, error) {
	asked := time.Now()
	age, err := noticeScript.Run(ctx, c.client, []string{rediskey.Notice(c.config.Prefix, namespace)}, millis(retention+noticeMargin)).Int64()
	ripe := time.Now().Add(noticePeriod - time.Duration(age)*time.Millisecond)
	return notice{asked: asked, ripe: ripe, covers: retention}, err
}

// watch performs the steps of a store that is not compact. Now and then it reads the
// notice in the same round trip. In the rare case that it then cannot rule out buckets,
// it asks again about each key that seemed not to be done.
func (c *compactor) watch(ctx context.Context, steps []step, send func(context.Context, []step)) {
	namespace := steps[0].op.ID.Namespace
	known, started := c.notices.Get(namespace)
	plain := known.absent || !started
	if !known.rulesOutBuckets() && slices.ContainsFunc(steps, forgets) {
		plain = false // A key may be done in both forms, and a Forget that has applied is not repeated.
	}
	if !plain {
		using(consultBuckets, steps)
	}
	if time.Now().After(known.nextAsk) && slices.ContainsFunc(steps, asksIfDone) {
		look := step{op: &dedup.Op{Verb: dedup.Read}, reply: &dedup.Reply{}, key: rediskey.Notice(c.config.Prefix, namespace), way: byPTTL}
		known.asked = time.Now()
		send(ctx, append(steps, look))
		known.absent = look.reply.Err == nil && look.reply.Record.State == dedup.Absent
		known.nextAsk = known.asked.Add(lookEvery)
		if !known.absent {
			known.nextAsk = time.Now().Add(askAgainAfter)
		}
		c.notices.Add(namespace, known)
	} else {
		send(ctx, steps)
	}
	if !plain || known.rulesOutBuckets() {
		return
	}
	steps = slices.DeleteFunc(steps, func(s step) bool {
		forgot := forgets(s) && s.reply.Applied
		return !asksIfDone(s) || forgot || s.reply.Err != nil || s.reply.Record.State == dedup.Done
	})
	send(ctx, using(consultBuckets, steps))
}

func readLook(cmd *redis.IntCmd, look step) {
	const noSuchKey = -2
	ttl, err := cmd.Result()
	look.reply.Err = err
	if ttl != noSuchKey {
		look.reply.Record.State = dedup.Done
	}
}

func asksIfDone(s step) bool {
	return s.op.Verb == dedup.Claim || s.op.Verb == dedup.Read || forgets(s)
}

func forgets(s step) bool { return s.op.Verb == dedup.Forget }
