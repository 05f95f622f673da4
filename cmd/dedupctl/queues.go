package main

import (
	"fmt"
	"slices"
	"strings"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/watermilldedup/watermill-dedup/internal/policy"
	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
)

type queues struct {
	Queues []rabbit.Queues `arg:"" name:"queue" sep:"none" help:"The queues that are consumed."`
	Delay  []time.Duration `placeholder:"7s" help:"Retry delays of yours that are not round figures, so that their wait queues are found."`
}

// queueState counts the messages that are in no consumer's hand.
type queueState struct {
	Queue      string   `json:"queue"`
	Exists     bool     `json:"exists"`
	Ready      int      `json:"ready"` // in the queue and its partitions
	Waiting    int      `json:"waiting"`
	Due        int      `json:"due"`
	Suspect    int      `json:"suspect"`
	Parked     int      `json:"parked"`
	Consumers  int      `json:"consumers"`
	Partitions int      `json:"partitions"`
	Unserved   int      `json:"partitions_without_consumer"`
	Delays     []string `json:"delays"` // of the wait queues that were found
}

func (c *queues) Run(a *app) error {
	if slices.Contains(c.Queues, "") || slices.ContainsFunc(c.Delay, func(d time.Duration) bool { return d <= 0 }) {
		return exit(exitUsage, "a queue's name cannot be empty, and --delay must be above zero")
	}
	dialer, err := a.dialer()
	if err != nil {
		return err
	}
	conn, err := dialer.Dial(a.ctx)
	if err != nil {
		return err
	}
	defer conn.Shut()

	var states []queueState
	var missing []string
	rows := [][]string{{"QUEUE", "READY", "WAITING", "DUE", "SUSPECT", "PARKED", "CONSUMERS", "PARTITIONS", "DELAYS"}}
	for _, q := range c.Queues {
		if a.ctx.Err() != nil {
			return errInterrupted
		}
		if err := refuseDeadName(conn, q); err != nil {
			return err
		}
		state, err := countQueue(conn, q, likelyDelays(c.Delay))
		if err != nil {
			return err
		}
		if !state.Exists {
			missing = append(missing, state.Queue)
		}
		states, rows = append(states, state), append(rows, state.row())
	}
	if err := a.print(states, rows...); err != nil || len(missing) == 0 {
		return err
	}
	return exit(exitNo, "there is no queue %s", strings.Join(missing, ", "))
}

// refuseDeadName returns an error if q is a dead queue, unless it is consumed and so has one itself.
func refuseDeadName(conn *rabbit.Conn, q rabbit.Queues) error {
	owner, isDead := strings.CutSuffix(string(q), rabbit.Queues("").Dead())
	if !isDead || len(q.Dead()) > rabbit.MaxName {
		return nil
	}
	if _, err := inspectQueue(conn, q.Dead()); !rabbit.HasCode(err, amqp.NotFound) {
		return nil
	}
	return exit(exitNo, "%s is a dead queue; give the name %s", q, owner)
}

func (s queueState) row() []string {
	ready, partitions := fmt.Sprint(s.Ready), fmt.Sprint(s.Partitions)
	if !s.Exists && s.Partitions == 0 {
		ready = "-"
	}
	if s.Unserved > 0 {
		partitions += fmt.Sprintf(" (%d with no consumer)", s.Unserved)
	}
	return []string{
		s.Queue, ready, fmt.Sprint(s.Waiting), fmt.Sprint(s.Due), fmt.Sprint(s.Suspect), fmt.Sprint(s.Parked),
		fmt.Sprint(s.Consumers), partitions, strings.Join(s.Delays, " "),
	}
}

// likelyDelays returns the delays whose wait queues are looked for, as AMQP cannot list queues.
func likelyDelays(given []time.Duration) []time.Duration {
	delays := slices.Concat(given, policy.Schedule(), policy.LongWaits())
	for unit, counts := range map[time.Duration][]time.Duration{
		time.Millisecond: {10, 50, 100, 200, 250, 500},
		time.Second:      {1, 2, 3, 4, 5, 10, 15, 20, 30, 45},
		time.Minute:      {1, 2, 3, 5, 10, 15, 20, 30},
		time.Hour:        {1, 2, 3, 4, 6, 12, 24},
	} {
		for _, count := range counts {
			delays = append(delays, count*unit)
		}
	}
	slices.Sort(delays)
	return slices.Compact(delays)
}

func countQueue(conn *rabbit.Conn, q rabbit.Queues, delays []time.Duration) (queueState, error) {
	var failure error
	find := func(name string) (state amqp.Queue, exists bool) {
		if failure != nil || len(name) > rabbit.MaxName {
			return state, false
		}
		state, err := inspectQueue(conn, name)
		if err != nil && !rabbit.HasCode(err, amqp.NotFound) {
			failure = fmt.Errorf("queue %s: %w", name, err)
		}
		return state, err == nil
	}
	depth := func(name string) int {
		state, _ := find(name)
		return state.Messages
	}

	own, exists := find(string(q))
	s := queueState{
		Queue: string(q), Exists: exists, Ready: own.Messages, Consumers: own.Consumers,
		Due: depth(q.Due()), Suspect: depth(q.Suspect()), Parked: depth(q.Dead()), Delays: []string{},
	}
	for _, delay := range delays {
		if wait, exists := find(q.Delay(delay)); exists {
			s.Waiting += wait.Messages
			s.Delays = append(s.Delays, delay.String())
		}
	}
	for {
		partition, exists := find(q.Partition(s.Partitions))
		if !exists {
			return s, failure
		}
		s.Partitions++
		s.Ready += partition.Messages
		if partition.Consumers == 0 {
			s.Unserved++
		}
	}
}
