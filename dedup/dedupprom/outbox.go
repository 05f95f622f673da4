package dedupprom

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

// backlogTimeout leaves half of Prometheus's default scrape timeout to spare.
const backlogTimeout = 5 * time.Second

// Outbox is an *outbox.Outbox or a *pgxoutbox.Outbox.
type Outbox interface {
	Backlog(ctx context.Context) (events int64, age time.Duration, err error)
}

// RegisterOutbox registers the size and age of box's backlog, under namespace.
// Each scrape reads them from the database, so they are right even when no relay
// is running.
func RegisterOutbox(registerer prometheus.Registerer, namespace string, box Outbox) error {
	if box == nil {
		return errors.New("dedupprom: the outbox is nil")
	}
	gauge := func(name, help string) *prometheus.Desc {
		return prometheus.NewDesc(name, help, nil, prometheus.Labels{namespaceLabel: label(namespace)})
	}
	err := registerer.Register(&backlogCollector{
		box:      box,
		events:   gauge("dedup_outbox_events", "Committed events that have not been relayed."),
		age:      gauge("dedup_outbox_oldest_seconds", "Age of the oldest event that has not been relayed."),
		readable: gauge("dedup_outbox_readable", "Whether the backlog could be read."),
	})
	if err != nil {
		return fmt.Errorf("dedupprom: %w", err)
	}
	return nil
}

type backlogCollector struct {
	box                   Outbox
	events, age, readable *prometheus.Desc
}

func (c *backlogCollector) Describe(to chan<- *prometheus.Desc) {
	to <- c.events
	to <- c.age
	to <- c.readable
}

func (c *backlogCollector) Collect(to chan<- prometheus.Metric) {
	ctx, cancel := context.WithTimeout(context.Background(), backlogTimeout)
	defer cancel()
	events, age, err := c.box.Backlog(ctx)
	if err != nil {
		// Reporting the error would fail the whole scrape, just when the other
		// metrics are needed.
		to <- prometheus.MustNewConstMetric(c.readable, prometheus.GaugeValue, 0)
		return
	}
	to <- prometheus.MustNewConstMetric(c.readable, prometheus.GaugeValue, 1)
	to <- prometheus.MustNewConstMetric(c.events, prometheus.GaugeValue, float64(events))
	to <- prometheus.MustNewConstMetric(c.age, prometheus.GaugeValue, age.Seconds())
}
