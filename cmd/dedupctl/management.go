package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
)

// maxManagementReply is room for the list of some hundred thousand queues.
const maxManagementReply = 128 << 20

// management reads from RabbitMQ's management plugin.
type management struct {
	api  string // It has no credentials, so errors may quote it.
	user *url.Userinfo
}

// parseManagement returns nil for an empty address.
func parseManagement(address string) (*management, error) {
	if address == "" {
		return nil, nil
	}
	parsed, err := url.Parse(address)
	if err != nil || rabbit.StrayAt(address) || parsed.Host == "" || parsed.Scheme != "http" && parsed.Scheme != "https" {
		return nil, exit(exitUsage, "--management is not of the form http://user:password@host:15672; percent-encode special characters in the password")
	}
	prefix := strings.TrimSuffix(strings.TrimRight(parsed.EscapedPath(), "/"), "/api")
	return &management{api: parsed.Scheme + "://" + parsed.Host + prefix + "/api/", user: parsed.User}, nil
}

func (m *management) get(ctx context.Context, path string, reply any) error {
	ctx, cancel := context.WithTimeout(ctx, serverTimeout)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, m.api+path, nil)
	if err != nil {
		return err
	}
	password, _ := m.user.Password()
	request.SetBasicAuth(m.user.Username(), password)
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("%s: %s", request.URL.EscapedPath(), response.Status)
	}
	decoder := json.NewDecoder(io.LimitReader(response.Body, maxManagementReply))
	decoder.UseNumber()
	if err := decoder.Decode(reply); err != nil {
		return fmt.Errorf("%s: read the reply: %w", request.URL.EscapedPath(), err)
	}
	return nil
}

// virtualHost is what the management plugin says of one.
type virtualHost struct {
	name     string
	queues   map[string]listedQueue
	policies []brokerPolicy
}

type listedQueue struct {
	Name           string     `json:"name"`
	Type           string     `json:"type"`
	Durable        bool       `json:"durable"`
	AutoDelete     bool       `json:"auto_delete"`
	Arguments      amqp.Table `json:"arguments"`
	Policy         string     `json:"policy"`
	OperatorPolicy string     `json:"operator_policy"`
	// Effective is missing from a reply that does not say which policies apply.
	Effective json.RawMessage `json:"effective_policy_definition"`
}

func (q listedQueue) shape() rabbit.Shape {
	args := amqp.Table{"x-queue-type": q.Type}
	maps.Copy(args, q.Arguments)
	return rabbit.Shape{Durable: q.Durable, AutoDelete: q.AutoDelete, Args: args}
}

type brokerPolicy struct {
	Name       string     `json:"name"`
	Pattern    string     `json:"pattern"`
	ApplyTo    string     `json:"apply-to"`
	Priority   int        `json:"priority"`
	Definition amqp.Table `json:"definition"`
	operator   bool
}

func (m *management) read(ctx context.Context, vhost string) (*virtualHost, error) {
	host := &virtualHost{name: vhost, queues: map[string]listedQueue{}}
	vhost = url.PathEscape(vhost)
	var operators []brokerPolicy
	if err := m.get(ctx, "policies/"+vhost, &host.policies); err != nil {
		return nil, err
	}
	if err := m.get(ctx, "operator-policies/"+vhost, &operators); err != nil {
		return nil, err
	}
	for _, p := range operators {
		p.operator = true
		host.policies = append(host.policies, p)
	}

	// Statistics lag by seconds, so they are asked for only if the broker names no policies without them.
	list := "queues/" + vhost + "?columns=name,type,durable,auto_delete,arguments,policy,operator_policy,effective_policy_definition"
	for _, path := range []string{list + "&disable_stats=true", list} {
		var queues []listedQueue
		if err := m.get(ctx, path, &queues); err != nil {
			return nil, err
		}
		for _, q := range queues {
			if host.queues[q.Name].Effective == nil {
				host.queues[q.Name] = q
			}
		}
		if !slices.ContainsFunc(queues, func(q listedQueue) bool { return q.Effective == nil }) {
			break
		}
	}
	return host, nil
}

// helpersOf returns the names of q's helpers, sorted. The lock is left out, as it holds nothing.
func (h *virtualHost) helpersOf(q rabbit.Queues) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(h.queues)), func(name string) bool { return !q.IsHelper(name) || name == q.Lock() })
}
