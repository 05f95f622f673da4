package dedupprom_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/dedupprom"
	"github.com/watermilldedup/watermill-dedup/dedup/memstore"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

// setUp returns an observer, and a function that returns each series' value, or
// for a histogram its count, by "name label label".
func setUp(t *testing.T) (dedup.Observer, func() map[string]float64) {
	registry := prometheus.NewPedanticRegistry()
	observer, err := dedupprom.New(registry)
	require.NoError(t, err)
	return observer, func() map[string]float64 {
		families, err := registry.Gather()
		require.NoError(t, err)
		values := map[string]float64{}
		for _, family := range families {
			for _, m := range family.GetMetric() {
				name := family.GetName()
				for _, label := range m.GetLabel() {
					name += " " + label.GetValue()
				}
				values[name] = m.GetCounter().GetValue() + m.GetGauge().GetValue() + float64(m.GetHistogram().GetSampleCount())
			}
		}
		return values
	}
}

func TestMetricsFollowTheGuard(t *testing.T) {
	observer, gather := setUp(t)
	guard := testenv.NewGuard(t, memstore.New(memstore.Config{MaxKeys: 1}), dedup.Config{Namespace: "n", Observer: observer})
	for i, key := range []string{"secret", "secret", "secret", "no room"} {
		_, _ = guard.Do(t.Context(), dedup.Call{Scope: "s", Key: key}, func(context.Context) ([]byte, error) {
			assert.InDelta(t, 1, gather()["dedup_claims_in_flight n s"], 0)
			return nil, map[int]error{0: errors.ErrUnsupported}[i]
		})
	}
	assert.Subset(t, gather(), map[string]float64{
		"dedup_outcomes_total n started s": 2, "dedup_outcomes_total n failed s": 1, "dedup_outcomes_total n handled s": 1,
		"dedup_outcomes_total n duplicate s": 1, "dedup_outcomes_total n unavailable s": 1, "dedup_outcomes_total n dead_lettered s": 0,
		"dedup_claims_in_flight n s": 0, "dedup_wait_seconds n s": 4, "dedup_handler_seconds n s": 2, "dedup_store_errors_total n": 1,
	})
	assert.NotContains(t, fmt.Sprint(gather()), "secret")
}

func TestEveryOutcomeIsCounted(t *testing.T) {
	source, err := os.ReadFile("../event.go")
	require.NoError(t, err)
	outcomes := regexp.MustCompile(`Outcome = "(\w+)"`).FindAllStringSubmatch(string(source), -1)
	require.NotEmpty(t, outcomes)
	observer, gather := setUp(t)
	for _, match := range outcomes {
		outcome := match[1]
		observer(t.Context(), dedup.Event{ID: dedup.ID{Namespace: "n", Scope: "s"}, Outcome: dedup.Outcome(outcome), Count: 1, Queue: &dedup.QueueState{Slots: 1}})
		values := gather()
		assert.InDelta(t, 1, values["dedup_outcomes_total n "+outcome+" s"]+values["dedup_published_total "+outcome]+
			map[string]float64{
				"store_call": values["dedup_store_operations_total n"], "delivered": values["dedup_message_age_seconds n s"], "queue_report": values["dedup_consumer_slots n s"],
			}[outcome], 0, outcome)
	}
}

func TestScopesAreBoundedAndMayHoldAnyBytes(t *testing.T) {
	observer, gather := setUp(t)
	for i := range 600 {
		observer(t.Context(), dedup.Event{ID: dedup.ID{Namespace: "\xff", Scope: fmt.Sprint(i, "\"\n\xfe")}, Outcome: dedup.Duplicate})
	}
	values := gather()
	assert.InDelta(t, 100, values["dedup_outcomes_total other duplicate other"], 0)
	assert.Equal(t, 501, strings.Count(fmt.Sprint(values), "dedup_claims_in_flight"))
}

func TestQueueHasOnlyTheSeriesThatAreKnown(t *testing.T) {
	observer, gather := setUp(t)
	report := func(state *dedup.QueueState) {
		observer(t.Context(), dedup.Event{ID: dedup.ID{Namespace: "n", Scope: "q"}, Outcome: dedup.QueueReport, Queue: state})
	}
	report(&dedup.QueueState{Running: 3, Slots: 8, Connected: true, Outage: true, Depth: &dedup.QueueDepth{Ready: 4, Waiting: 5, Parked: 6}})
	assert.Subset(t, gather(), map[string]float64{
		"dedup_consumer_slots_in_use n q": 3, "dedup_consumer_slots n q": 8,
		"dedup_consumer_connected n q": 1, "dedup_consumer_paused n q": 0, "dedup_consumer_outage n q": 1,
		"dedup_queue_messages n q ready": 4, "dedup_queue_messages n q waiting": 5, "dedup_queue_messages n q parked": 6,
	})
	report(&dedup.QueueState{})
	assert.Contains(t, gather(), "dedup_consumer_connected n q")
	assert.NotContains(t, gather(), "dedup_queue_messages n q parked")
	report(nil)
	assert.NotContains(t, gather(), "dedup_consumer_connected n q")
}
