// Package policy decides what becomes of a delivery, from its history, its
// verdict and the settings. It is pure: it has no clock, no broker and no state.
package policy

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
)

// A crash returns every message in hand, so returns alone blame nobody: they
// only make a message a suspect. Suspects are delivered one at a time, and a
// return from there is counted as a crash.
const (
	suspectAfter = 2
	maxCrashes   = 4
	// maxPardons keeps a message that does kill the process from being let out for ever.
	maxPardons = 2
)

// MaxWaitInPlace is the most that an ordered message's waits add up to. It cannot
// be copied, so it waits in the consumer's hand, and the broker's default consumer
// timeout is 30 minutes.
const MaxWaitInPlace = 20 * time.Minute

// maxLookEvery keeps the interval within what its header holds.
const maxLookEvery = 7 * 24 * time.Hour

// ErrCrashes is the reason for parking a message that keeps coming back.
var ErrCrashes = errors.New("the message was in hand each time its consumer crashed or lost its connection")

// ErrNearLimit is the reason for parking an ordered message before its queue drops it.
var ErrNearLimit = errors.New("the message went back to its queue so often, in crashes, lost connections or hand-overs, that it neared the delivery limit")

// Schedule returns a copy of the first retry delays that are set, or the default ones.
func Schedule(choices ...[]time.Duration) []time.Duration {
	for _, delays := range choices {
		if delays != nil {
			return slices.Clone(delays)
		}
	}
	return []time.Duration{time.Second, 5 * time.Second, 30 * time.Second, 2 * time.Minute}
}

// Source is the kind of queue that a delivery came from.
type Source uint8

// The sources.
const (
	FromMain    Source = iota // the queue that producers send to, or one of its partitions
	FromDue                   // copies whose wait in the broker has ended
	FromSuspect               // copies that may be crashing the process
)

// Settings is what the policy needs of a queue's settings.
type Settings struct {
	RetryDelays []time.Duration
	Ordered     bool
}

// InPlace reports whether a delivery from source must wait where it is.
func (s Settings) InPlace(source Source) bool { return s.Ordered && source == FromMain }

// Action is what to do with a delivery.
type Action uint8

// The actions.
const (
	Run     Action = iota // hand it to the handler
	Look                  // it is not due, but must look whether its key is done
	Ack                   // it is finished
	Wait                  // bring it back at History.Due, or at once if that has passed
	Suspect               // move it to the suspects' queue
	Park                  // move it to the dead queue
	Route                 // move it to its key's partition
)

// Decision is an action, and the history that the message goes on with.
type Decision struct {
	Action  Action
	History rabbit.History
	// Outcome is what to report, if anything, with Delay and Err.
	Outcome dedup.Outcome
	Delay   time.Duration
	Err     error
}

// Arrival is how a delivery reached the consumer.
type Arrival struct {
	Source      Source
	Redelivered bool
	// Survived means that this process has outlived the connection with which the
	// message went back, so the message did not kill it.
	Survived bool
	// Trusting means that this process has run a suspect, and lived.
	Trusting bool
	// NearLimit means that a few more returns would have the broker drop it.
	NearLimit bool
	Now       time.Time
}

// OnArrival decides whether a delivery may run as it is.
//
// A redelivery is copied first. That writes the return into its history, which
// a classic queue would not count, and gives the copy a whole delivery limit, at
// the end of which a quorum queue would drop it.
func (s Settings) OnArrival(h rabbit.History, a Arrival) Decision {
	early := h.Due.After(a.Now)
	if s.InPlace(a.Source) && !early { // A delayed message has no place until it is due.
		if a.NearLimit {
			return Parked(h, ErrNearLimit, a.Now)
		}
		return Decision{Action: Run, History: h}
	}
	if a.Redelivered && !a.Survived {
		h = CountReturn(h, a.Source)
	}
	isolated := a.Source == FromSuspect && !a.Redelivered
	action := Run
	switch {
	case h.Crashes >= maxCrashes:
		return Parked(h, ErrCrashes, a.Now)
	case early && !lookIsDue(h, a.Now):
		action = Wait
	case isolated && a.Trusting && h.Crashes == 0 && h.Pardons < maxPardons:
		// Most suspects were only bystanders, and one at a time they would take hours.
		h.Pardons++
		h.Returns = suspectAfter - 1
		action = Wait
	case h.Returns >= suspectAfter && !isolated:
		action = Suspect
	case a.Redelivered:
		action = Wait
	case early:
		action = Look
	}
	return Decision{Action: action, History: h}
}

// CountReturn adds to h that its message came back unacked from source.
//
// A graceful stop returns messages to the main queue too, so that proves nothing.
// It happens once at most, as the message is then copied.
func CountReturn(h rabbit.History, source Source) rabbit.History {
	if source != FromMain {
		h.Returns++
	}
	if source == FromSuspect {
		h.Crashes++
	}
	return h
}

// Result is how a delivery's pass through the handler ended.
type Result struct {
	Source Source
	Err    error
	// Looked means that the pass was a Look.
	Looked bool
	// Outage means that this failure is taken for an outage of something else.
	Outage bool
	// Retention is how long the message's key is remembered, if that is known.
	Retention    time.Duration
	Started, Now time.Time
}

// OnVerdict decides what follows a pass through the handler.
func (s Settings) OnVerdict(h rabbit.History, r Result) Decision {
	verdict := dedup.VerdictOf(r.Err)
	switch {
	case verdict.Kind == dedup.VerdictDone:
		return Decision{Action: Ack, History: h}
	case r.Looked:
		h.LookedAt = r.Now
		return Decision{Action: Wait, History: h}
	}
	if r.Source == FromSuspect && !verdict.Refusal {
		h.Returns = min(h.Returns, suspectAfter-1) // It has run alone, and the process lives.
	}
	if verdict.Kind == dedup.VerdictDefer {
		return s.wait(h, r, verdict.Delay, dedup.Deferred)
	}

	h.Reason = r.Err.Error()
	if h.FailedAt.IsZero() {
		h.FailedAt = r.Started
	}
	delay := verdict.Delay
	if verdict.Kind == dedup.VerdictRetry && len(s.RetryDelays) > 0 {
		delay = s.RetryDelays[min(h.Attempts, len(s.RetryDelays)-1)]
	}
	if r.Outage && verdict.Kind != dedup.VerdictPermanent {
		return s.wait(h, r, delay, dedup.Deferred)
	}
	h.Attempts++
	if verdict.Kind == dedup.VerdictPermanent || h.Attempts > len(s.RetryDelays) {
		return Parked(h, r.Err, r.Now)
	}
	return s.wait(h, r, delay, dedup.Retried)
}

func (s Settings) wait(h rabbit.History, r Result, delay time.Duration, outcome dedup.Outcome) Decision {
	// A wait for the store or for another owner has no limit, as parking would let the
	// key's next message overtake one that may be running.
	if s.InPlace(r.Source) && !dedup.VerdictOf(r.Err).Refusal {
		if !h.Due.IsZero() && r.Started.After(h.Due) { // It has also waited for a slot, or for its probe.
			h.Waited += r.Started.Sub(h.Due)
		}
		if delay > MaxWaitInPlace-h.Waited {
			return Parked(h, fmt.Errorf("an ordered message may wait for %v in all, not %v more: %w", MaxWaitInPlace, delay, r.Err), r.Now)
		}
		h.Waited += delay
	}
	h.Due = time.Time{} // A due time is rounded up, so with no delay it would be early.
	if delay > 0 {
		h.Due = r.Now.Add(delay)
	}
	// A duplicate may do the work meanwhile. In a long wait, its record would be
	// gone by the time this copy is due.
	h.LookEvery, h.LookedAt = 0, time.Time{}
	if half := r.Retention / 2; half > 0 && delay > half {
		h.LookEvery = min(max(half, ShortestWait), maxLookEvery)
		h.LookedAt = r.Now
	}
	return Decision{Action: Wait, History: h, Outcome: outcome, Delay: delay, Err: r.Err}
}

// Parked returns the decision to park a message for reason.
func Parked(h rabbit.History, reason error, now time.Time) Decision {
	h.Reason = reason.Error()
	h.ParkedAt = now
	return Decision{Action: Park, History: h, Outcome: dedup.DeadLettered, Err: reason}
}
