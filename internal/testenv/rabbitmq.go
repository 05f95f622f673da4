package testenv

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/watermilldedup/watermill-dedup/internal/policy"
	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
)

// RabbitMQ is a running broker, with the user guest.
type RabbitMQ struct {
	*Process
	Addr string
	Node string
	t    TB
}

// StartRabbitMQ starts a broker with default settings.
func StartRabbitMQ(t TB) *RabbitMQ { return StartRabbitMQWith(t, "") }

// StartRabbitMQWith starts a broker with more lines in its rabbitmq.conf.
func StartRabbitMQWith(t TB, config string) *RabbitMQ {
	r := newRabbitMQ(t, startPortMapper(t), config)
	Run(t, r.Process)
	return r
}

// StartManagedRabbitMQ starts a broker with the management plugin, and returns that
// plugin's address too.
func StartManagedRabbitMQ(t TB) (r *RabbitMQ, management string) {
	management = Addr(t)
	config := "management.tcp.ip = 127.0.0.1\nmanagement.tcp.port = " + Port(management) + "\n"
	r = newRabbitMQ(t, startPortMapper(t), config, "rabbitmq_management")
	Run(t, r.Process)
	Await(t, time.Minute, "the management plugin", Listening(management))
	return r, management
}

// StartRabbitMQCluster starts three brokers that form one cluster.
func StartRabbitMQCluster(t TB) []*RabbitMQ {
	mapper := startPortMapper(t)
	nodes := []*RabbitMQ{newRabbitMQ(t, mapper, ""), newRabbitMQ(t, mapper, ""), newRabbitMQ(t, mapper, "")}
	var wg sync.WaitGroup
	for _, node := range nodes {
		wg.Go(func() { Run(t, node.Process) })
	}
	wg.Wait()
	for _, node := range nodes[1:] {
		node.Ctl("stop_app")
		node.Ctl("reset")
		node.Ctl("join_cluster", nodes[0].Node)
		node.Ctl("start_app")
	}
	return nodes
}

// erlangPath is a PATH that finds the Erlang which belongs to RabbitMQ.
func erlangPath(t TB) string {
	return filepath.Dir(Tool(t, "rabbitmq-server")) + ":" + os.Getenv("PATH")
}

// startPortMapper starts a private epmd, which Erlang would leave running.
func startPortMapper(t TB) (port string) {
	addr := Addr(t)
	Run(t, &Process{
		Path: "/usr/bin/env", Args: []string{"epmd", "-address", "127.0.0.1", "-port", Port(addr)},
		Env:   []string{"PATH=" + erlangPath(t)},
		Ready: Listening(addr),
	})
	return Port(addr)
}

func newRabbitMQ(t TB, mapperPort, config string, plugins ...string) *RabbitMQ {
	addr, dir := Addr(t), Dir(t)
	r := &RabbitMQ{Addr: addr, Node: "dedup" + Port(addr) + "@localhost", t: t}
	files := map[string]string{
		"rabbitmq.conf":  "listeners.tcp.1 = " + addr + "\nlog.console = true\nlog.file = false\nlog.console.level = warning\n" + config,
		"plugins":        "[" + strings.Join(plugins, ",") + "].",
		"env.conf":       "",
		".erlang.cookie": "dedup" + mapperPort,
	}
	for name, text := range files {
		must(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o400))
	}
	const loopback = "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}"
	r.Process = &Process{
		Path: Tool(t, "rabbitmq-server"),
		Env: []string{
			"PATH=" + erlangPath(t), "HOME=" + dir, "LANG=C.UTF-8",
			"ERL_EPMD_PORT=" + mapperPort, "ERL_CRASH_DUMP_SECONDS=0",
			"RABBITMQ_NODENAME=" + r.Node, "RABBITMQ_DIST_PORT=" + Port(Addr(t)),
			"RABBITMQ_CONFIG_FILE=" + dir + "/rabbitmq.conf", "RABBITMQ_CONF_ENV_FILE=" + dir + "/env.conf",
			"RABBITMQ_ENABLED_PLUGINS_FILE=" + dir + "/plugins",
			"RABBITMQ_MNESIA_BASE=" + dir + "/data", "RABBITMQ_LOG_BASE=" + dir + "/log",
			// With input allowed, the script becomes the broker instead of its parent.
			"RABBITMQ_ALLOW_INPUT=1", "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS=-noinput " + loopback,
			"RABBITMQ_CTL_ERL_ARGS=" + loopback + " -setcookie dedup" + mapperPort,
		},
		Ready: func() error {
			conn, err := amqp.Dial(r.URL())
			if err == nil {
				err = conn.Close()
			}
			return err
		},
	}
	return r
}

// URL returns the broker's address.
func (r *RabbitMQ) URL() string { return AMQPURL(r.Addr) }

// AMQPURL returns the URL of a broker at addr, or of a proxy to one.
func AMQPURL(addr string) string { return "amqp://guest:guest@" + addr + "/" }

// Ctl runs rabbitmqctl and returns its output.
func (r *RabbitMQ) Ctl(args ...string) string {
	r.t.Helper()
	cmd := exec.Command(filepath.Join(filepath.Dir(r.Path), "rabbitmqctl"), append([]string{"-q", "-n", r.Node}, args...)...)
	cmd.Env = append(os.Environ(), r.Env...)
	return strings.TrimSpace(run(r.t, cmd))
}

// Shell runs a line in sh, where rabbitmqctl acts on this broker.
func (r *RabbitMQ) Shell(t TB, line string) string {
	t.Helper()
	cmd := exec.Command("sh", "-c", line)
	cmd.Env = append(os.Environ(), r.Env...)
	return run(t, cmd)
}

// Channel returns a channel on a connection of its own.
func (r *RabbitMQ) Channel(t TB) *amqp.Channel {
	t.Helper()
	conn, err := amqp.Dial(r.URL())
	must(t, err)
	t.Cleanup(func() { _ = conn.CloseDeadline(time.Now().Add(time.Second)) })
	ch, err := conn.Channel()
	must(t, err)
	return ch
}

func (r *RabbitMQ) with(t TB, fn func(ch *amqp.Channel)) {
	var scope Scope
	defer scope.Close()
	fn(r.Channel(nested{t, &scope}))
}

// nested fails a test, but cleans up with a shorter scope.
type nested struct {
	TB
	scope *Scope
}

func (n nested) Cleanup(fn func()) { n.scope.Cleanup(fn) }

// Quorum is the arguments of a plain quorum queue.
func Quorum() amqp.Table { return amqp.Table{"x-queue-type": "quorum"} }

// Declare declares a durable queue.
func (r *RabbitMQ) Declare(t TB, queue string, args amqp.Table) {
	r.with(t, func(ch *amqp.Channel) {
		_, err := ch.QueueDeclare(queue, true, false, false, false, args)
		must(t, err)
	})
}

// DeleteAtEnd deletes a queue and its usual helpers when t ends, and those for each
// given number of partitions. With a few hundred quorum queues, RabbitMQ 3.10 stops
// accepting connections.
func (r *RabbitMQ) DeleteAtEnd(t TB, queue string, partitions ...int) {
	q := rabbit.Queues(queue)
	queues := []string{queue, q.Dead(), q.Due(), q.Suspect(), q.Active(), q.Delay(50 * time.Millisecond), q.Delay(200 * time.Millisecond)}
	for _, wait := range append(policy.Schedule(), policy.LongWaits()...) {
		queues = append(queues, q.Delay(wait))
	}
	for _, n := range partitions {
		queues = append(queues, q.Layout(), q.Sorting(), q.Sharing(n), q.Wanting(n))
		for i := range n {
			queues = append(queues, q.Partition(i))
		}
	}
	t.Cleanup(func() {
		r.with(t, func(ch *amqp.Channel) {
			for _, queue := range queues {
				_, _ = ch.QueueDelete(queue, false, false, false)
			}
		})
	})
}

// Publish sends messages to a queue, and waits until the broker has them.
func (r *RabbitMQ) Publish(t TB, queue string, messages ...amqp.Publishing) {
	r.with(t, func(ch *amqp.Channel) {
		must(t, ch.Confirm(false))
		confirms := make([]*amqp.DeferredConfirmation, len(messages))
		for i, msg := range messages {
			var err error
			msg.DeliveryMode = amqp.Persistent
			confirms[i], err = ch.PublishWithDeferredConfirm("", queue, false, false, msg)
			must(t, err)
		}
		for _, confirm := range confirms {
			if !confirm.Wait() {
				t.Fatalf("testenv: the broker refused a message for %s", queue)
			}
		}
	})
}

// Depth returns how many messages are ready in the queues, together.
func (r *RabbitMQ) Depth(t TB, queues ...string) (depth int) {
	r.with(t, func(ch *amqp.Channel) {
		for _, queue := range queues {
			state, err := ch.QueueDeclarePassive(queue, true, false, false, false, nil)
			must(t, err)
			depth += state.Messages
		}
	})
	return depth
}

// Take removes n messages from a queue, waiting for them if need be.
func (r *RabbitMQ) Take(t TB, queue string, n int) (messages []amqp.Delivery) {
	t.Helper()
	r.with(t, func(ch *amqp.Channel) {
		Await(t, 90*time.Second, "messages in "+queue, func() error {
			for len(messages) < n {
				msg, ok, err := ch.Get(queue, true)
				must(t, err)
				if !ok {
					return fmt.Errorf("%d of %d have come", len(messages), n)
				}
				messages = append(messages, msg)
			}
			return nil
		})
	})
	return messages
}
