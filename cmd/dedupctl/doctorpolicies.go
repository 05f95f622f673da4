package main

import (
	"encoding/json"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"al.essio.dev/pkg/shellescape"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
)

// checkPolicies reports each policy that endangers the messages of queues. The
// broker says which policy applies where, as Go cannot match its patterns.
func (h *virtualHost) checkPolicies(queues []rabbit.Queues, r *report) {
	var unseen []string
	for _, q := range queues {
		for _, name := range append(h.helpersOf(q), string(q)) {
			if h.queues[name].Effective == nil {
				unseen = append(unseen, name)
			}
		}
	}
	safe := len(unseen) == 0
	if !safe {
		r.check("policies", false, "the management plugin does not say which apply to "+strings.Join(unseen, ", "),
			"Check that --management and --amqp are the same broker. If a queue is new, run doctor again in a minute.")
	}
	for _, p := range h.policies {
		if f := h.checkPolicy(p, queues); !f.OK {
			safe = false
			r.add(f)
		}
	}
	if safe {
		r.check("policies", true, "none endangers messages", "")
	}
}

// checkPolicy gives one command for all of queues, as two that each rewrote the
// policy would undo one another.
func (h *virtualHost) checkPolicy(p brokerPolicy, queues []rabbit.Queues) finding {
	victims := map[string][]string{} // the queues that suffer each harm
	harmsOn := func(q rabbit.Queues, name string) map[string]string {
		harms := h.harms(p, q, name)
		for key, harm := range harms {
			text := fmt.Sprintf("%s: %s %s", key, rabbit.Text(p.Definition[key]), harm)
			victims[text] = append(victims[text], name)
		}
		return harms
	}
	var commands, spared []string
	for _, q := range queues {
		for _, name := range h.helpersOf(q) {
			if len(harmsOn(q, name)) > 0 {
				spared = append(spared, q.HelperPattern())
			}
		}
		harms := harmsOn(q, string(q))
		if len(harms) == 0 {
			continue
		}
		// The queue keeps the rest of the policy, which may give it a dead-letter exchange.
		own := p.without(harms, q)
		if len(own.Definition) > 0 {
			own.Name = h.unusedName(p.Name + "-" + string(q))
			commands = append(commands, own.command(h.name))
		} else {
			spared = append(spared, regexp.QuoteMeta(string(q)))
		}
	}
	if len(spared) > 0 {
		narrowed := p
		narrowed.Pattern = "^(?!(?:" + strings.Join(slices.Compact(spared), "|") + ")$).*(?:" + p.Pattern + ")"
		commands = append(commands, narrowed.command(h.name))
	}

	var found []string
	for _, harm := range slices.Sorted(maps.Keys(victims)) {
		found = append(found, harm+", on "+nameSome(victims[harm]))
	}
	what := "policy " + p.Name
	if p.operator {
		what = "operator " + what
	}
	return finding{
		Check: what, OK: len(found) == 0, Found: strings.Join(found, "; "), Command: strings.Join(commands, " && "),
		Fix: "Run its command, which changes nothing for other queues. Then run doctor again, as a lower policy may take its place.",
	}
}

func nameSome(names []string) string {
	const most = 3
	if len(names) <= most {
		return strings.Join(names, ", ")
	}
	return fmt.Sprintf("%s and %d more", strings.Join(names[:most], ", "), len(names)-most)
}

func (p brokerPolicy) appliesTo(queue listedQueue) bool {
	if p.operator {
		return p.Name == queue.OperatorPolicy
	}
	return p.Name == queue.Policy
}

// setByPolicy returns the value that a queue's policies give key. An operator's comes last, and wins.
func (h *virtualHost) setByPolicy(queue listedQueue, key string) (value string) {
	for _, p := range h.policies {
		if p.appliesTo(queue) && p.Definition[key] != nil {
			value = rabbit.Text(p.Definition[key])
		}
	}
	return value
}

// refusesWith reports whether overflow makes the full queue refuse new messages.
// A quorum queue takes reject-publish-dlx for drop-head.
func (q listedQueue) refusesWith(overflow string) bool {
	return overflow == "reject-publish" || overflow == "reject-publish-dlx" && q.Type != "quorum"
}

// harms returns what p's keys do to the messages in name, which is q or one of its helpers.
func (h *virtualHost) harms(p brokerPolicy, q rabbit.Queues, name string) map[string]string {
	queue, listed := h.queues[name]
	if !listed || !p.appliesTo(queue) {
		return nil
	}
	fate := "drops"
	if queue.Arguments["x-dead-letter-exchange"] != nil || h.setByPolicy(queue, "dead-letter-exchange") != "" {
		fate = "dead-letters"
	}
	overflow := h.setByPolicy(queue, "overflow")
	refusesByPolicy := queue.refusesWith(overflow)
	declaredToRefuse := queue.refusesWith(rabbit.Text(queue.Arguments["x-overflow"]))

	harms := map[string]string{}
	for key, value := range p.Definition {
		// Of a policy's limit and the queue's own, the lower wins.
		limit, _ := strconv.ParseInt(rabbit.Text(value), 10, 64)
		if own, err := strconv.ParseInt(rabbit.Text(queue.Arguments["x-"+key]), 10, 64); err == nil && own >= 0 && own <= limit {
			continue
		}
		switch key {
		case "expires":
			harms[key] = "deletes an unused queue with its messages"
		case "message-ttl":
			harms[key] = fate + " messages that wait that long"
		case "delivery-limit":
			if queue.Type == "quorum" && limit >= 0 && limit < int64(queue.shape().DeliveryLimit()) {
				harms[key] = fate + " messages that come back that often"
			}
		case "overflow":
			if declaredToRefuse && !queue.refusesWith(rabbit.Text(value)) {
				harms[key] = "overrides reject-publish, so a full queue or a failing broker loses messages"
			}
		case "max-length", "max-length-bytes":
			switch {
			case refusesByPolicy: // The operator has chosen to hold senders back, which loses nothing.
			case overflow != "" || !declaredToRefuse:
				harms[key] = fate + " the oldest messages of a full queue"
			case name != string(q):
				harms[key] = "refuses copies when full, which holds up their originals"
			}
		}
	}
	return harms
}

// unusedName returns name, with a number if setting it would replace a policy.
func (h *virtualHost) unusedName(name string) string {
	unused := name
	for n := 2; slices.ContainsFunc(h.policies, func(p brokerPolicy) bool { return p.Name == unused }); n++ {
		unused = name + "-" + strconv.Itoa(n)
	}
	return unused
}

// without returns a policy that takes p's place on q alone, and lacks the keys of harms.
func (p brokerPolicy) without(harms map[string]string, q rabbit.Queues) brokerPolicy {
	own := p
	own.Pattern = "^" + regexp.QuoteMeta(string(q)) + "$"
	own.Priority++
	own.Definition = amqp.Table{}
	for key, value := range p.Definition {
		if harms[key] == "" {
			own.Definition[key] = value
		}
	}
	return own
}

// command returns the shell command that sets p.
func (p brokerPolicy) command(vhost string) string {
	verb := "set_policy"
	if p.operator {
		verb = "set_operator_policy"
	}
	definition, _ := json.Marshal(p.Definition) // It was read from JSON.
	return shellescape.QuoteCommand([]string{
		"rabbitmqctl", verb, "--vhost=" + vhost, "--priority=" + strconv.Itoa(p.Priority), "--apply-to=" + p.ApplyTo,
		"--", p.Name, p.Pattern, string(definition),
	})
}
