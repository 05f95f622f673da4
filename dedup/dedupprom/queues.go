package dedupprom

import (
	"sync"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/watermilldedup/watermill-dedup/dedup"
)

// queues is the latest report of each queue that is being consumed. A value that is
// not known has no series, so that a stale one raises and hides no alert.
type queues struct {
	messages, running, slots, connected, paused, outage *prometheus.Desc

	mu     sync.Mutex
	states map[[2]string]dedup.QueueState // by namespace and queue
}

func newQueues() *queues {
	gauge := func(name, help string, more ...string) *prometheus.Desc {
		return prometheus.NewDesc(name, help, append([]string{namespaceLabel, "queue"}, more...), nil)
	}
	return &queues{
		messages:  gauge("dedup_queue_messages", "Messages that no consumer has in hand, by state. Every replica reports the same.", "state"),
		running:   gauge("dedup_consumer_slots_in_use", "Handlers that are running."),
		slots:     gauge("dedup_consumer_slots", "Handlers that may run at once."),
		connected: gauge("dedup_consumer_connected", "Whether the queue is consumed, or stood by for."),
		paused:    gauge("dedup_consumer_paused", "Whether the queue is paused."),
		outage:    gauge("dedup_consumer_outage", "Whether messages are held, as all of them fail."),
		states:    map[[2]string]dedup.QueueState{},
	}
}

func (q *queues) observe(e *dedup.Event) {
	labels := [2]string{label(e.Namespace), label(e.Scope)}
	q.mu.Lock()
	defer q.mu.Unlock()
	delete(q.states, labels)
	if e.Queue != nil && len(q.states) < maxScopes {
		q.states[labels] = *e.Queue
	}
}

func (q *queues) Describe(to chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{q.messages, q.running, q.slots, q.connected, q.paused, q.outage} {
		to <- desc
	}
}

func (q *queues) Collect(to chan<- prometheus.Metric) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for labels, state := range q.states {
		gauge := func(desc *prometheus.Desc, value int, more ...string) {
			to <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, float64(value), append(labels[:], more...)...)
		}
		gauge(q.running, state.Running)
		gauge(q.slots, state.Slots)
		gauge(q.connected, oneIf(state.Connected))
		gauge(q.paused, oneIf(state.Paused))
		gauge(q.outage, oneIf(state.Outage))
		if depth := state.Depth; depth != nil {
			gauge(q.messages, depth.Ready, "ready")
			gauge(q.messages, depth.Waiting, "waiting")
			gauge(q.messages, depth.Parked, "parked")
		}
	}
}

func oneIf(condition bool) int {
	if condition {
		return 1
	}
	return 0
}
