package consumer

import (
	"encoding/json"
	"maps"
	"slices"
	"strings"

	amqp "github.com/rabbitmq/amqp091-go"
)

// Definitions returns the queues, exchanges and bindings that the handlers need,
// as the JSON that rabbitmqctl import_definitions reads. With those in place, the
// consumer's user needs no configure right. It does not connect.
func (c *Consumer) Definitions() ([]byte, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.mistake(); err != nil {
		return nil, err
	}
	return c.broker.definitions(c.queues)
}

// Definitions is [Consumer.Definitions] for subscriptions to topics.
func (s *Subscriber) Definitions(topics ...string) ([]byte, error) {
	queues := make([]Queue, len(topics))
	for i, topic := range topics {
		queues[i].Name = topic
	}
	return s.broker.definitions(queues)
}

type definitions struct {
	Queues    []definition        `json:"queues"`
	Exchanges []definition        `json:"exchanges"`
	Bindings  []bindingDefinition `json:"bindings"`
	vhost     string
}

// definition is a queue or an exchange.
type definition struct {
	Name       string     `json:"name"`
	Vhost      string     `json:"vhost"`
	Type       string     `json:"type,omitempty"`
	Durable    bool       `json:"durable"`
	AutoDelete bool       `json:"auto_delete"`
	Internal   bool       `json:"internal,omitempty"`
	Arguments  amqp.Table `json:"arguments"`
}

type bindingDefinition struct {
	Source          string     `json:"source"`
	Vhost           string     `json:"vhost"`
	Destination     string     `json:"destination"`
	DestinationType string     `json:"destination_type"`
	RoutingKey      string     `json:"routing_key"`
	Arguments       amqp.Table `json:"arguments"`
}

func (b *broker) definitions(queues []Queue) ([]byte, error) {
	all := definitions{Queues: []definition{}, Exchanges: []definition{}, Bindings: []bindingDefinition{}, vhost: b.dialer.Vhost()}
	for _, q := range queues {
		sub, err := b.newSubscription(q)
		if err != nil {
			return nil, err
		}
		all.add(sub.topology)
	}
	return json.MarshalIndent(all, "", "  ")
}

func (d *definitions) add(t *topology) {
	d.addQueue(t.main)
	for _, name := range append(t.helperNames(), t.orderNames()...) {
		d.addQueue(t.helper(name))
	}
	for _, b := range t.bindings {
		d.addBinding(definition{Name: b.Exchange, Type: b.kind(), Durable: true}, t.name(), b.Key, b.Arguments)
	}
	if t.stock == nil || t.stock.Exchange.GenerateName(t.topic) == "" {
		return
	}
	exchange, key := t.stock.Exchange, ""
	if generate := t.stock.QueueBind.GenerateRoutingKey; generate != nil {
		key = generate(t.name())
	}
	d.addBinding(definition{
		Name: exchange.GenerateName(t.topic), Type: exchange.Type, Durable: exchange.Durable,
		AutoDelete: exchange.AutoDeleted, Internal: exchange.Internal, Arguments: exchange.Arguments,
	}, t.name(), key, t.stock.QueueBind.Arguments)
}

func (d *definitions) addQueue(q declaration) {
	d.Queues = append(d.Queues, definition{Name: q.name, Vhost: d.vhost, Durable: q.Durable, AutoDelete: q.AutoDelete, Arguments: notNil(q.Args)})
}

func (d *definitions) addBinding(exchange definition, queue, key string, args amqp.Table) {
	exchange.Vhost = d.vhost
	exchange.Arguments = notNil(exchange.Arguments)
	builtIn := strings.HasPrefix(exchange.Name, "amq.")
	if !builtIn && !slices.ContainsFunc(d.Exchanges, func(other definition) bool { return other.Name == exchange.Name }) {
		d.Exchanges = append(d.Exchanges, exchange)
	}
	d.Bindings = append(d.Bindings, bindingDefinition{
		Source: exchange.Name, Vhost: d.vhost, Destination: queue, DestinationType: "queue", RoutingKey: key, Arguments: notNil(args),
	})
}

// notNil returns a table that is written as an object, as the broker refuses null.
func notNil(table amqp.Table) amqp.Table {
	copied := amqp.Table{}
	maps.Copy(copied, table)
	return copied
}
