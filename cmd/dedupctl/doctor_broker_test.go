package main

import (
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/consumer"
	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/memstore"
	"github.com/watermilldedup/watermill-dedup/internal/rabbit"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
)

type managedBroker struct {
	*testenv.RabbitMQ
	management string
}

var managed = testenv.Shared(func(t testenv.TB) managedBroker {
	server, management := testenv.StartManagedRabbitMQ(t)
	return managedBroker{server, management}
})

// clinic is a virtual host of one test's own, with a user who may do anything in it.
type clinic struct {
	ctl
	vhost, user, url, management string
}

func newClinic(t *testing.T) clinic {
	t.Parallel()
	c := clinic{vhost: "it's " + t.Name(), user: t.Name()}
	c.url = "amqp://" + c.user + ":hunter2@" + managed().Addr + "/" + url.PathEscape(c.vhost)
	c.management = "--management=http://" + c.user + ":hunter2@" + managed().management
	c.ctl = ctl{t, []string{"DEDUP_AMQP=" + c.url}}
	c.put(`{}`, "vhosts", c.vhost)
	c.put(`{"password":"hunter2","tags":"policymaker"}`, "users", c.user)
	c.put(`{"configure":".*","write":".*","read":".*"}`, "permissions", c.vhost, "guest")
	c.permit(".*", ".*", ".*")
	return c
}

func (c clinic) put(body string, path ...string) {
	c.t.Helper()
	address := "http://guest:guest@" + managed().management + "/api"
	for _, part := range path {
		address += "/" + url.PathEscape(part)
	}
	request, err := http.NewRequest(http.MethodPut, address, strings.NewReader(body))
	require.NoError(c.t, err)
	request.Header.Set("Content-Type", "application/json")
	response, err := http.DefaultClient.Do(request)
	require.NoError(c.t, err)
	defer response.Body.Close()
	require.Less(c.t, response.StatusCode, 300, "%v %s", path, body)
}

func (c clinic) permit(configure, write, read string) {
	c.put(fmt.Sprintf(`{"configure":%q,"write":%q,"read":%q}`, configure, write, read), "permissions", c.vhost, c.user)
}

func (c clinic) policy(kind, name, pattern string, priority int, definition string) {
	c.t.Helper()
	c.put(fmt.Sprintf(`{"pattern":%q,"priority":%d,"apply-to":"queues","definition":%s}`, pattern, priority, definition), kind, c.vhost, name)
}

func (c clinic) channel() *amqp.Channel {
	conn, err := amqp.Dial(c.url)
	require.NoError(c.t, err)
	c.t.Cleanup(func() { _ = conn.Close() })
	ch, err := conn.Channel()
	require.NoError(c.t, err)
	return ch
}

func (c clinic) declare(name string, args amqp.Table) {
	_, err := c.channel().QueueDeclare(name, true, false, false, false, args)
	require.NoError(c.t, err)
}

func (c clinic) consume(queues ...consumer.Queue) (stop func() error) {
	guard := testenv.NewGuard(c.t, memstore.New(memstore.Config{}), dedup.Config{Namespace: "billing"})
	service, err := consumer.New(consumer.Config{URL: c.url, Guard: guard.Guard, RetryDelays: []time.Duration{time.Second}, Logger: guard.Log.Logger()})
	require.NoError(c.t, err)
	for _, q := range queues {
		service.HandleQueue(q, func(*message.Message) error { return nil })
	}
	stop = testenv.Start(c.t, service)
	for _, q := range queues {
		testenv.AwaitCount(c.t, "consumers", 1, func() int {
			state, _ := c.channel().QueueDeclarePassive(q.Name, true, false, false, false, nil)
			return min(state.Consumers, 1)
		})
	}
	return stop
}

func (c clinic) host() *virtualHost {
	api, err := parseManagement(strings.TrimPrefix(c.management, "--management="))
	require.NoError(c.t, err)
	host, err := api.read(c.t.Context(), c.vhost)
	require.NoError(c.t, err)
	return host
}

// await waits until every queue is listed as wanted, as RabbitMQ 3 names policies only in its statistics.
func (c clinic) await(wanted func(listedQueue) bool) map[string]listedQueue {
	c.t.Helper()
	var queues map[string]listedQueue
	testenv.Await(c.t, time.Minute, "the queues' policies", func() error {
		queues = c.host().queues
		for _, q := range queues {
			if q.Effective == nil || !wanted(q) {
				return fmt.Errorf("%s has %q and %q", q.Name, q.Policy, q.OperatorPolicy)
			}
		}
		return nil
	})
	return queues
}

func checks(faults map[string]finding) []string { return slices.Sorted(maps.Keys(faults)) }

func TestDoctorPassesHealthyQueuesAndNamesMissingRights(t *testing.T) {
	c := newClinic(t)
	c.consume(
		consumer.Queue{Name: "orders", OrderBy: dedup.KeyFromHeader("account"), Partitions: 2},
		consumer.Queue{Name: "brief", Arguments: amqp.Table{"x-expires": int32(3_600_000)}},
	)
	before := c.await(func(listedQueue) bool { return true })
	assert.Contains(t, c.run(0, "doctor", "orders", "brief"), "14 of 14 are right")
	assert.NotContains(t, c.run(0, "doctor", "orders", "brief", c.management), "skip")
	assert.Equal(t, before, c.host().queues)
	assert.Contains(t, c.faults("orders", "--partitions=3")["helpers of orders"].Found, "orders.dedup.part.2")
	assert.Contains(t, c.faults("brief", "--delay=7s")["helpers of brief"].Found, "brief.dedup.wait.7s")

	const write, read = `^(amq\.default|orders)$`, `^(orders(\..*)?|shop)$` // as in docs/queues.md
	c.permit("^$", write, read)
	assert.Regexp(t, "skip +arguments", c.run(0, "doctor", "orders"))
	assert.Contains(t, c.run(0, "doctor", "orders", c.management), "14 of 14 are right")
	c.permit("^$", "^orders$", read)
	assert.Contains(t, c.faults("orders")["right to make copies"].Fix, "amq.default")
	c.permit(".*", write, `^orders(\.dead)?$`)
	assert.Contains(t, c.faults("orders")["right to read orders"].Found, "orders.dedup.part.1")
}

func TestDoctorPassesOtherSafeDeadQueuesAndALock(t *testing.T) {
	c := newClinic(t)
	c.declare("plain.dead", nil)
	c.declare("endless.dead", amqp.Table{"x-queue-type": "quorum", "x-delivery-limit": int32(1_000_000)})
	c.consume(consumer.Queue{Name: "plain"}, consumer.Queue{Name: "endless"})
	c.run(0, "dead", "summary", "plain")
	c.run(0, "doctor", "plain", "endless")
	c.run(0, "doctor", "plain", "endless", c.management)
}

func TestDoctorFindsWrongHelpersAndTouchesNoMessage(t *testing.T) {
	c := newClinic(t)
	q := rabbit.Queues("orders")
	c.declare("orders", q.Arguments(true))
	wrong := map[string]amqp.Table{
		q.Delay(time.Second):      {"x-message-ttl": int32(60_000)},
		q.Delay(30 * time.Second): {"x-dead-letter-routing-key": "elsewhere"},
		q.Dead():                  {"x-max-length": int32(10), "x-delivery-limit": int32(20)},
		q.Due():                   {"x-expires": int32(3_600_000)},
		q.Active():                {"x-single-active-consumer": false},
		q.Partition(1):            {"x-delivery-limit": int32(3)},
		q.Layout():                {"x-queue-type": "classic"},
		q.Delay(7 * time.Second):  {"x-overflow": "drop-head"},
	}
	for name, change := range wrong {
		args := q.Helper(name, rabbit.Shape{}).Args
		maps.Copy(args, change)
		c.declare(name, args)
	}
	ch := c.channel()
	require.NoError(t, ch.Confirm(false))
	holders := []string{"orders", q.Active(), q.Partition(1), q.Layout(), q.Dead()}
	for _, name := range holders {
		for _, id := range []string{"first", "second"} {
			confirm, err := ch.PublishWithDeferredConfirm("", name, false, false, amqp.Publishing{MessageId: id})
			require.NoError(t, err)
			require.True(t, confirm.Wait())
		}
	}

	for _, how := range []string{"--delay=7s", c.management} {
		faults := c.faults("orders", how)
		for name, change := range wrong {
			for argument, value := range change {
				assert.Contains(t, faults["arguments of "+name].Found, argument, how)
				if name != q.Layout() {
					assert.Contains(t, faults["arguments of "+name].Found, fmt.Sprint(value), how)
				}
			}
		}
		assert.Equal(t, "missing: "+q.Suspect(), faults["helpers of orders"].Found)
		assert.Contains(t, faults["queue "+q.Partition(1)].Found, "no consumer")
	}
	assert.Len(t, c.host().queues, len(wrong)+1)
	for _, name := range holders {
		deliveries, err := ch.Consume(name, "", false, false, false, false, nil)
		require.NoError(t, err)
		for _, id := range []string{"first", "second"} {
			var d amqp.Delivery
			select {
			case d = <-deliveries:
			case <-time.After(time.Minute):
			}
			assert.Equal(t, id, d.MessageId, name)
			assert.False(t, d.Redelivered, name)
		}
	}
}

func TestDoctorsCommandsMendPolicies(t *testing.T) {
	c := newClinic(t)
	const queue, name = `o'rders (eu) $HOME+"é"`, "-it's `all`"
	c.consume(consumer.Queue{Name: queue, Arguments: testenv.Quorum()})
	c.declare("bystander", testenv.Quorum())
	c.policy("policies", name, `^\w`, 0,
		`{"expires":3600000,"message-ttl":3600000,"max-length":1000,"delivery-limit":5,"overflow":"drop-head","dead-letter-exchange":"graves"}`)
	c.policy("policies", name+"-"+queue, "^unrelated$", 0, `{"max-length":1}`)
	c.policy("operator-policies", "caps", "rders|stander", -1, `{"max-length-bytes":1000000000}`)

	c.await(func(q listedQueue) bool { return q.Policy == name && q.OperatorPolicy == "caps" })
	faults := c.faults(queue, c.management)
	require.Equal(t, []string{"operator policy caps", "policy " + name}, checks(faults))
	for _, key := range []string{"expires", "message-ttl", "max-length", "delivery-limit", "overflow"} {
		assert.Contains(t, faults["policy "+name].Found, key+": ")
	}
	out := c.run(exitNo, "doctor", queue, c.management)
	assert.NotContains(t, out, "hunter2")
	commands := regexp.MustCompile(`(?m)^rabbitmqctl .*`).FindAllString(out, -1)
	require.Equal(t, []string{faults["policy "+name].Command, faults["operator policy caps"].Command}, commands)

	managed().Shell(t, commands[0])
	c.await(func(q listedQueue) bool { return (q.Policy == name) == (q.Name == "bystander") })
	assert.Equal(t, []string{"operator policy caps"}, checks(c.faults(queue, c.management)))
	managed().Shell(t, commands[1])
	after := c.await(func(q listedQueue) bool { return (q.OperatorPolicy == "caps") == (q.Name == "bystander") })
	c.run(0, "doctor", queue, c.management)

	assert.True(t, slices.ContainsFunc(c.host().policies, func(p brokerPolicy) bool { return p.Pattern == "^unrelated$" }), "no policy is overwritten")
	assert.Equal(t, []string{name, "caps"}, []string{after["bystander"].Policy, after["bystander"].OperatorPolicy})
	assert.JSONEq(t, `{"overflow":"drop-head","dead-letter-exchange":"graves"}`, string(after[queue].Effective))
	assert.Empty(t, after[queue+".dead"].Policy+after[queue+".dead"].OperatorPolicy)

	c.policy("policies", "harmless", ".*", 9, `{"max-length":1000,"overflow":"reject-publish"}`)
	c.await(func(q listedQueue) bool { return q.Policy == "harmless" })
	c.run(0, "doctor", queue, c.management)
}

func TestPolicyIsJudgedWithTheQueuesOwnArguments(t *testing.T) {
	q := rabbit.Queues("q")
	for _, test := range []struct {
		queue      string
		definition amqp.Table
		want       string
	}{
		{q.Dead(), amqp.Table{"message-ttl": 1000}, "drops messages"},
		{q.Due(), amqp.Table{"message-ttl": 1000}, "dead-letters messages"},
		{q.Delay(time.Second), amqp.Table{"message-ttl": 5000}, ""},
		{q.Dead(), amqp.Table{"max-length": 5}, "drops the oldest"},
		{q.Dead(), amqp.Table{"max-length": 5, "overflow": "reject-publish-dlx"}, "drops the oldest"},
		{q.Due(), amqp.Table{"max-length": 5}, "refuses copies"},
		{q.Partition(0), amqp.Table{"delivery-limit": 100}, "come back"},
		{q.Due(), amqp.Table{"delivery-limit": 100}, ""},
		{q.Dead(), amqp.Table{"delivery-limit": -1}, ""},
	} {
		p := brokerPolicy{Name: "p", Definition: test.definition}
		host := virtualHost{policies: []brokerPolicy{p}, queues: map[string]listedQueue{
			test.queue: {Type: "quorum", Policy: "p", Arguments: q.Helper(test.queue, rabbit.Shape{}).Args},
		}}
		f := host.checkPolicy(p, []rabbit.Queues{q})
		assert.Equal(t, test.want == "", f.OK, test)
		assert.Contains(t, f.Found, test.want, test)
	}
}

func TestManagementPortIsNotTakenForAMQP(t *testing.T) {
	t.Parallel()
	assert.Contains(t, ctl{t, []string{"DEDUP_AMQP=" + testenv.AMQPURL(managed().management)}}.run(exitFailed, "queues", "orders"), "check the port")
}

func TestDoctorKeepsTheManagementPasswordToItself(t *testing.T) {
	c := newClinic(t)
	for address, want := range map[string]struct {
		code int
		text string
	}{
		"http://guest:hunter3@" + managed().management:  {exitNo, "401"},
		"http://guest:hunter3@" + testenv.Addr(t):       {exitNo, "refused"},
		"http://guest:hunter3%@" + managed().management: {exitUsage, "percent-encode"},
		"http://localhost:1/hunter3@" + managed().Addr:  {exitUsage, "percent-encode"},
		"guest:hunter3@" + managed().management:         {exitUsage, "http://"},
	} {
		out := ctl{t, append(c.env, "DEDUP_MANAGEMENT="+address)}.run(want.code, "doctor", "orders")
		assert.Contains(t, out, want.text)
		assert.NotContains(t, out, "hunter")
	}
}
