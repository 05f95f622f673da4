// Package dedupprom turns the events of a Guard, an inbox, a consumer and a
// publisher into Prometheus metrics. docs/operations.md lists them.
//
// Labels hold only namespaces, scopes, queues and outcomes: never keys, callers or paths.
package dedupprom

import (
	"context"
	"fmt"
	"maps"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/watermilldedup/watermill-dedup/dedup"
)

// namespaceLabel is not "namespace", which a scrape in Kubernetes adds with another meaning.
const namespaceLabel = "dedup_namespace"

// maxScopes bounds the series. Scopes beyond it are counted together as "other".
const maxScopes = 500

// scoped is every outcome that has a scope. All start at zero when a scope is
// first seen, so that a rate notices the first failure.
var scoped = []dedup.Outcome{
	dedup.Started, dedup.Duplicate, dedup.Republished, dedup.Busy, dedup.Conflict, dedup.Rejected, dedup.Unavailable, dedup.Unguarded,
	dedup.Handled, dedup.Failed, dedup.LeaseLost, dedup.Unrecorded, dedup.Committed, dedup.Staged, dedup.AlreadyCommitted, dedup.RolledBack,
	dedup.Retried, dedup.Deferred, dedup.DeadLettered, dedup.TokenIssued, dedup.TokenRedeemed, dedup.TokenRefused,
}

// New registers the metrics, and returns the Observer that feeds them. Use one
// for everything in a process.
func New(registerer prometheus.Registerer) (dedup.Observer, error) {
	counter := func(name, help string, labels ...string) *prometheus.CounterVec {
		return prometheus.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, labels)
	}
	histogram := func(name, help string, labels ...string) *prometheus.HistogramVec {
		return prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: name, Help: help, Buckets: []float64{.0005, .002, .01, .05, .25, 1, 5, 15, 60, 300},
		}, labels)
	}
	m := &metrics{
		outcomes: counter("dedup_outcomes_total", "Outcomes of work.", namespaceLabel, "scope", "outcome"),
		inFlight: prometheus.NewGaugeVec(prometheus.GaugeOpts{Name: "dedup_claims_in_flight", Help: "Handlers running under a claim."}, []string{namespaceLabel, "scope"}),
		wait:     histogram("dedup_wait_seconds", "Time until work was started, skipped or refused.", namespaceLabel, "scope"),
		handler:  histogram("dedup_handler_seconds", "Run time of handlers.", namespaceLabel, "scope"),
		age: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: "dedup_message_age_seconds", Help: "Time from when a message was sent, or due, until a run of it began.",
			Buckets: []float64{1, 2, 5, 15, 60, 300, 900, 3600, 6 * 3600, 24 * 3600},
		}, []string{namespaceLabel, "scope"}),
		queues: newQueues(),

		storeCalls:  histogram("dedup_store_call_seconds", "Duration of batches sent to the store.", namespaceLabel),
		storeOps:    counter("dedup_store_operations_total", "Operations sent to the store.", namespaceLabel),
		storeErrors: counter("dedup_store_errors_total", "Batches that failed, in whole or in part.", namespaceLabel),

		published: counter("dedup_published_total", "Messages published, by outcome.", "outcome"),
		confirms:  histogram("dedup_publish_seconds", "Time until a publish was confirmed."),
	}
	m.series.Store(&map[dedup.ID]*series{})
	for _, outcome := range []dedup.Outcome{dedup.Confirmed, dedup.Returned, dedup.PublishFailed} {
		m.published.WithLabelValues(string(outcome))
	}
	for _, c := range []prometheus.Collector{m.outcomes, m.inFlight, m.wait, m.handler, m.storeCalls, m.storeOps, m.storeErrors, m.published, m.confirms, m.age, m.queues} {
		if err := registerer.Register(c); err != nil {
			return nil, fmt.Errorf("dedupprom: %w", err)
		}
	}
	return m.observe, nil
}

type metrics struct {
	outcomes, storeOps, storeErrors, published *prometheus.CounterVec
	wait, handler, age, storeCalls, confirms   *prometheus.HistogramVec
	inFlight                                   *prometheus.GaugeVec
	queues                                     *queues

	mu     sync.Mutex                           // held to add a scope
	series atomic.Pointer[map[dedup.ID]*series] // copied on write, so that events take no lock
}

// series is one scope's metrics, looked up once.
type series struct {
	outcomes      map[dedup.Outcome]prometheus.Counter
	inFlight      prometheus.Gauge
	wait, handler prometheus.Observer
	age           func() prometheus.Observer // made when needed, as only a consumer has it
}

func (m *metrics) observe(_ context.Context, e dedup.Event) {
	switch e.Outcome {
	case dedup.StoreCall:
		namespace := label(e.Namespace)
		m.storeCalls.WithLabelValues(namespace).Observe(e.Duration.Seconds())
		m.storeOps.WithLabelValues(namespace).Add(float64(e.Count))
		if failures := m.storeErrors.WithLabelValues(namespace); e.Err != nil {
			failures.Inc()
		}
	case dedup.QueueReport:
		m.queues.observe(&e)
	case dedup.Confirmed:
		m.confirms.WithLabelValues().Observe(e.Duration.Seconds())
		fallthrough
	case dedup.Returned, dedup.PublishFailed:
		m.published.WithLabelValues(string(e.Outcome)).Add(float64(e.Count))
	default:
		m.seriesOf(dedup.ID{Namespace: e.Namespace, Scope: e.Scope}).observe(&e)
	}
}

func (s *series) observe(e *dedup.Event) {
	if counter := s.outcomes[e.Outcome]; counter != nil {
		counter.Inc()
	}
	switch e.Outcome {
	case dedup.Started:
		s.inFlight.Inc()
		fallthrough
	case dedup.Duplicate, dedup.Republished, dedup.Busy, dedup.Unavailable:
		s.wait.Observe(e.Duration.Seconds())
	case dedup.Delivered:
		s.age().Observe(e.Duration.Seconds())
	case dedup.Handled, dedup.Failed:
		s.inFlight.Dec()
		s.handler.Observe(e.Duration.Seconds())
	}
}

func (m *metrics) seriesOf(id dedup.ID) *series {
	all := *m.series.Load()
	s := all[id]
	if s == nil && len(all) >= maxScopes {
		id = dedup.ID{Namespace: "other", Scope: "other"}
		s = all[id]
	}
	if s != nil {
		return s
	}

	m.mu.Lock()
	defer m.mu.Unlock()
	namespace, scope := label(id.Namespace), label(id.Scope)
	s = &series{
		outcomes: map[dedup.Outcome]prometheus.Counter{}, inFlight: m.inFlight.WithLabelValues(namespace, scope),
		wait: m.wait.WithLabelValues(namespace, scope), handler: m.handler.WithLabelValues(namespace, scope),
		age: sync.OnceValue(func() prometheus.Observer { return m.age.WithLabelValues(namespace, scope) }),
	}
	for _, outcome := range scoped {
		s.outcomes[outcome] = m.outcomes.WithLabelValues(namespace, scope, string(outcome))
	}
	all = maps.Clone(*m.series.Load())
	all[id] = s
	m.series.Store(&all)
	return s
}

// label makes name a valid label value; the client panics on anything else.
func label(name string) string {
	return strings.ToValidUTF8(name[:min(len(name), dedup.MaxName)], "\uFFFD")
}
