package policy_test

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"pgregory.net/rapid"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/policy"
	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
	"github.com/watermilldedup/watermill-dedup/internal/seeded"
)

type history = rabbit.History

var (
	errBoom  = errors.New("boom")
	now      = time.Date(2027, 1, 2, 3, 4, 5, 0, time.UTC)
	started  = now.Add(-time.Second)
	settings = policy.Settings{RetryDelays: []time.Duration{time.Second, time.Minute}}
	ordered  = policy.Settings{RetryDelays: settings.RetryDelays, Ordered: true}
)

func TestOnVerdict(t *testing.T) {
	failed := func(attempts int, wait time.Duration) history {
		return history{Attempts: attempts, Reason: "boom", FailedAt: started, Due: now.Add(wait)}
	}
	parked := func(attempts int) history {
		return history{Attempts: attempts, Reason: "boom", FailedAt: started, ParkedAt: now}
	}
	for name, test := range map[string]struct {
		settings policy.Settings
		before   history
		result   policy.Result
		action   policy.Action
		outcome  dedup.Outcome
		after    history
	}{
		"success":                      {settings, history{}, policy.Result{}, policy.Ack, "", history{}},
		"the first failure":            {settings, history{}, policy.Result{Err: errBoom}, policy.Wait, dedup.Retried, failed(1, time.Second)},
		"the second":                   {settings, history{Attempts: 1}, policy.Result{Err: errBoom}, policy.Wait, dedup.Retried, failed(2, time.Minute)},
		"the last":                     {settings, history{Attempts: 2}, policy.Result{Err: errBoom}, policy.Park, dedup.DeadLettered, parked(3)},
		"no retries":                   {policy.Settings{}, history{}, policy.Result{Err: errBoom}, policy.Park, dedup.DeadLettered, parked(1)},
		"RetryAfter":                   {settings, history{}, policy.Result{Err: dedup.RetryAfter(errBoom, time.Hour)}, policy.Wait, dedup.Retried, failed(1, time.Hour)},
		"RetryAfter with none left":    {settings, history{Attempts: 2}, policy.Result{Err: dedup.RetryAfter(errBoom, 0)}, policy.Park, dedup.DeadLettered, parked(3)},
		"Permanent":                    {settings, history{}, policy.Result{Err: dedup.Permanent(errBoom)}, policy.Park, dedup.DeadLettered, parked(1)},
		"Permanent in an outage":       {settings, history{}, policy.Result{Err: dedup.Permanent(errBoom), Outage: true}, policy.Park, dedup.DeadLettered, parked(1)},
		"the last attempt, an outage":  {settings, history{Attempts: 2}, policy.Result{Err: errBoom, Outage: true}, policy.Wait, dedup.Deferred, failed(2, time.Minute)},
		"Defer with no attempts left":  {policy.Settings{}, history{}, policy.Result{Err: dedup.Defer(errBoom, time.Hour)}, policy.Wait, dedup.Deferred, history{Due: now.Add(time.Hour)}},
		"a busy key":                   {settings, history{}, policy.Result{Err: dedup.ErrBusy}, policy.Wait, dedup.Deferred, history{Due: now.Add(time.Second)}},
		"a wait within the retention":  {settings, history{LookEvery: 1}, policy.Result{Err: dedup.Defer(errBoom, time.Hour), Retention: 2 * time.Hour}, policy.Wait, dedup.Deferred, history{Due: now.Add(time.Hour)}},
		"a wait past the retention":    {settings, history{}, policy.Result{Err: dedup.Defer(errBoom, time.Hour), Retention: time.Hour}, policy.Wait, dedup.Deferred, history{Due: now.Add(time.Hour), LookEvery: 30 * time.Minute, LookedAt: now}},
		"a look that finds nothing":    {settings, history{Due: now.Add(time.Hour)}, policy.Result{Err: dedup.Permanent(errBoom), Looked: true}, policy.Wait, "", history{Due: now.Add(time.Hour), LookedAt: now}},
		"a look that finds it done":    {settings, history{}, policy.Result{Looked: true}, policy.Ack, "", history{}},
		"a suspect that ran":           {settings, history{Returns: 5}, policy.Result{Source: policy.FromSuspect, Err: dedup.Defer(errBoom, 0)}, policy.Wait, dedup.Deferred, history{Returns: 1}},
		"a suspect that could not run": {settings, history{Returns: 5}, policy.Result{Source: policy.FromSuspect, Err: dedup.ErrBusy}, policy.Wait, dedup.Deferred, history{Returns: 5, Due: now.Add(time.Second)}},
		"ordered":                      {ordered, history{}, policy.Result{Err: errBoom}, policy.Wait, dedup.Retried, history{Attempts: 1, Reason: "boom", FailedAt: started, Due: now.Add(time.Second), Waited: time.Second}},
		"ordered, waits that add up": {ordered, history{Waited: 19 * time.Minute}, policy.Result{Err: dedup.Defer(errBoom, 2*time.Minute)}, policy.Park, dedup.DeadLettered,
			history{Reason: "an ordered message may wait for 20m0s in all, not 2m0s more: boom", ParkedAt: now, Waited: 19 * time.Minute}},
		"ordered, long waits for a probe": {ordered, history{Due: started.Add(-20 * time.Minute)}, policy.Result{Err: errBoom, Outage: true}, policy.Park, dedup.DeadLettered, history{
			Reason: "an ordered message may wait for 20m0s in all, not 1s more: boom", FailedAt: started, ParkedAt: now, Due: started.Add(-20 * time.Minute), Waited: 20 * time.Minute}},
		"ordered, a claim held for long": {ordered, history{Waited: 20 * time.Minute}, policy.Result{Err: dedup.ErrBusy}, policy.Wait, dedup.Deferred,
			history{Due: now.Add(time.Second), Waited: 20 * time.Minute}},
		"ordered, too long a wait": {ordered, history{}, policy.Result{Err: dedup.Defer(errBoom, time.Hour)}, policy.Park, dedup.DeadLettered,
			history{Reason: "an ordered message may wait for 20m0s in all, not 1h0m0s more: boom", ParkedAt: now}},
	} {
		test.result.Started, test.result.Now = started, now
		got := test.settings.OnVerdict(test.before, test.result)
		assert.Equal(t, test.action, got.Action, name)
		assert.Equal(t, test.outcome, got.Outcome, name)
		assert.Equal(t, test.after, got.History, name)
	}
}

func TestOnArrival(t *testing.T) {
	type arrival = policy.Arrival
	const due, suspect = policy.FromDue, policy.FromSuspect
	later := now.Add(time.Hour)
	crashed := func(h history) history {
		h.Reason, h.ParkedAt = policy.ErrCrashes.Error(), now
		return h
	}
	for name, test := range map[string]struct {
		settings policy.Settings
		before   history
		arrival  arrival
		action   policy.Action
		after    history
	}{
		"a first delivery":             {settings, history{}, arrival{}, policy.Run, history{}},
		"back from the main queue":     {settings, history{}, arrival{Redelivered: true}, policy.Wait, history{}},
		"back from the due queue":      {settings, history{}, arrival{Source: due, Redelivered: true}, policy.Wait, history{Returns: 1}},
		"back again":                   {settings, history{Returns: 1}, arrival{Source: due, Redelivered: true}, policy.Suspect, history{Returns: 2}},
		"back with our own connection": {settings, history{Returns: 1}, arrival{Source: due, Redelivered: true, Survived: true}, policy.Wait, history{Returns: 1}},
		"a suspect after a wait":       {settings, history{Returns: 2}, arrival{Source: due}, policy.Suspect, history{Returns: 2}},
		"the first suspect":            {settings, history{Returns: 2}, arrival{Source: suspect}, policy.Run, history{Returns: 2}},
		"a later one":                  {settings, history{Returns: 7}, arrival{Source: suspect, Trusting: true}, policy.Wait, history{Returns: 1, Pardons: 1}},
		"one pardoned twice":           {settings, history{Returns: 2, Pardons: 2}, arrival{Source: suspect, Trusting: true}, policy.Run, history{Returns: 2, Pardons: 2}},
		"one that has crashed":         {settings, history{Returns: 3, Crashes: 1}, arrival{Source: suspect, Trusting: true}, policy.Run, history{Returns: 3, Crashes: 1}},
		"a crash":                      {settings, history{Returns: 2}, arrival{Source: suspect, Redelivered: true}, policy.Suspect, history{Returns: 3, Crashes: 1}},
		"the fourth":                   {settings, history{Returns: 5, Crashes: 3}, arrival{Source: suspect, Redelivered: true}, policy.Park, crashed(history{Returns: 6, Crashes: 4})},
		"due just now":                 {settings, history{Due: now}, arrival{Source: due}, policy.Run, history{Due: now}},
		"early":                        {settings, history{Due: later}, arrival{Source: due}, policy.Wait, history{Due: later}},
		"early, in a long wait":        {settings, history{Due: later, LookEvery: 1}, arrival{Source: due}, policy.Look, history{Due: later, LookEvery: 1}},
		"ordered":                      {ordered, history{}, arrival{Redelivered: true}, policy.Run, history{}},
		"ordered, near its limit":      {ordered, history{}, arrival{Redelivered: true, NearLimit: true}, policy.Park, history{Reason: policy.ErrNearLimit.Error(), ParkedAt: now}},
	} {
		test.arrival.Now = now
		got := test.settings.OnArrival(test.before, test.arrival)
		assert.Equal(t, test.action, got.Action, name)
		assert.Equal(t, test.after, got.History, name)
	}
}

func TestHopsAreNeverEarlyAndUnderASecondLate(t *testing.T) {
	const renewal = 10 * time.Second
	waits := append([]time.Duration{10 * time.Millisecond, policy.ShortestWait, 5 * time.Second}, policy.LongWaits()...)
	seeded.Check(t, func(t *rapid.T) {
		delay := time.Duration(rapid.Int64Range(0, int64(30*24*time.Hour)).Draw(t, "delay"))
		retention := rapid.SampledFrom([]time.Duration{0, time.Hour, 24 * time.Hour}).Draw(t, "retention")
		h := settings.OnVerdict(history{}, policy.Result{Err: dedup.Defer(errBoom, delay), Retention: retention, Now: now}).History
		renewed := delay < 48*time.Hour && rapid.Bool().Draw(t, "renewed")
		clock, looked := now, now
		for hops := 0; ; hops++ {
			hop := policy.NextHop(waits, h, clock)
			if hop != 0 && !slices.Contains(waits, hop) {
				t.Fatalf("no queue holds a copy for %v", hop)
			}
			if hop > renewal && renewed { // It is the only one in its queue, and upkeep copies it on.
				clock = clock.Add(renewal)
				continue
			}
			clock = clock.Add(hop)
			action := settings.OnArrival(h, policy.Arrival{Source: policy.FromDue, Now: clock}).Action
			if action != policy.Wait {
				assert.True(t, retention == 0 || clock.Sub(looked) < retention, "a duplicate's record may have come and gone")
				looked = clock
				h = settings.OnVerdict(h, policy.Result{Err: errBoom, Looked: true, Now: clock}).History
			}
			if action == policy.Run {
				assert.True(t, retention == time.Hour || renewed || hops < 200, fmt.Sprint(hops, " hops"))
				break
			}
		}
		assert.WithinRange(t, clock, now.Add(delay), now.Add(delay+time.Second))
	})
}
