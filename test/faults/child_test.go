package faults

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"os"
	"os/signal"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"

	"github.com/watermilldedup/watermill-dedup/consumer"
	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/inbox"
	"github.com/watermilldedup/watermill-dedup/dedup/outbox"
	"github.com/watermilldedup/watermill-dedup/dedup/redisstore"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/internal/testenv/testdb"
	"github.com/watermilldedup/watermill-dedup/publisher"
)

const childVariable = "DEDUP_TEST_CHILD"

func TestMain(m *testing.M) {
	logging.Disable()
	if settings := os.Getenv(childVariable); settings != "" {
		var c child
		check(json.Unmarshal([]byte(settings), &c))
		c.main()
		return
	}
	testenv.Main(m)
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// child is a consumer process, which is this test program run again. It writes
// what it does to a journal.
type child struct {
	AMQP, Redis, Queue, Journal string

	Lease       time.Duration
	Work        time.Duration
	WorkPerMiB  time.Duration
	Retry       bool   // with the default delays; otherwise one failure parks
	Outage      string // a file; while it exists handlers fail, and they have three quick retries
	Concurrency int
	ExitAtReady bool
	Ordered     bool
	OrderBy     string // a header
	Partitions  int
	FailEvery   int              // fail one run in so many
	Outputs     bool             // use a router, and publish an output for each message
	Database    *testdb.Database // commit each message through an inbox
	Batch       bool
	Outbox      bool
	Link        *chainLink // be one service of a chain
	DieAt       string     // a point at which kill -9 strikes any message with "poison" in its ID
	Gate        string     // a file that handlers wait for
	WatchMemory bool
	FillPools   bool // open all of the Redis client's connections at the start
	WatchHeap   bool // note each new peak of the heap

	journal *os.File
	runs    *atomic.Int64
}

func (c *child) note(kind, id string) {
	_, err := fmt.Fprintln(c.journal, kind, id, os.Getpid(), time.Now().UnixMilli())
	check(err)
}

func (c *child) reach(point, id string) {
	if point == c.DieAt && strings.Contains(id, "poison") {
		check(syscall.Kill(os.Getpid(), syscall.SIGKILL))
		select {}
	}
}

func (c *child) main() {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	c.runs = &atomic.Int64{}
	var err error
	c.journal, err = os.OpenFile(c.Journal, os.O_APPEND|os.O_WRONLY, 0)
	check(err)
	if c.Link != nil {
		c.runChainLink(ctx)
		return
	}
	options := &redis.Options{Addr: c.Redis}
	if c.FillPools {
		// The client's pools fill when Redis hangs, and their buffers take nearly 4 MiB.
		// Filled from the start, they neither look like a leak nor hide one.
		options.PoolSize, options.MinIdleConns = 20, 20
		options.PipelineMinIdleConns = redis.DefaultPipelinePoolSize
	}
	guard, err := dedup.New(redisstore.New(redis.NewClient(options), redisstore.Config{}), dedup.Config{
		Namespace: "faults", Lease: c.Lease,
		Observer: func(_ context.Context, e dedup.Event) {
			if e.Outcome == dedup.LeaseLost || e.Outcome == dedup.Unrecorded || e.Outcome == dedup.DeadLettered {
				c.note(string(e.Outcome), e.Key)
			}
			if e.Outcome == dedup.Retried && !errors.Is(e.Err, errOutage) {
				c.note("blamed", e.Key)
			}
		},
	})
	check(err)
	defer guard.Close()

	config := consumer.Config{URL: c.AMQP, Ordered: c.Ordered, Concurrency: c.Concurrency, RetryDelays: []time.Duration{}}
	if c.Retry {
		config.RetryDelays = nil
	}
	if c.Outage != "" {
		config.RetryDelays = quickRetries
	}
	if c.FailEvery > 0 {
		config.RetryDelays = slices.Repeat([]time.Duration{20 * time.Millisecond}, 10)
	}
	if c.WatchHeap {
		go c.watchHeap()
	}
	var runner testenv.Runner
	if c.Outputs {
		runner = c.router(config, guard)
	} else {
		config.Guard, config.OuterMiddleware = guard, []message.HandlerMiddleware{c.outer}
		handler := c.handle
		if c.Database != nil {
			handler = c.inboxHandler(ctx)
		}
		queues, err := consumer.New(config)
		check(err)
		queue := consumer.Queue{Name: c.Queue, Partitions: c.Partitions}
		if c.OrderBy != "" {
			queue.OrderBy = dedup.KeyFromHeader(c.OrderBy)
		}
		queues.HandleQueue(queue, handler)
		runner = queues
	}
	go func() {
		<-runner.Ready()
		c.note("ready", "-")
		if c.ExitAtReady {
			// Long enough for what the broker has sent to arrive, as it would in a real program.
			time.Sleep(20 * time.Millisecond)
			os.Exit(1)
		}
		for c.WatchMemory {
			var memory runtime.MemStats
			runtime.GC()
			runtime.ReadMemStats(&memory)
			// The runtime's own figure for stacks swings by over a mebibyte with the same
			// goroutines, as it counts the free parts of their blocks.
			const stackSize = 8 << 10
			c.note("memory", fmt.Sprint(int(memory.HeapAlloc)+runtime.NumGoroutine()*stackSize))
			time.Sleep(time.Second)
		}
	}()
	check(runner.Run(ctx))
}

func (c *child) watchHeap() {
	var peak uint64
	for range time.Tick(10 * time.Millisecond) {
		var memory runtime.MemStats
		runtime.ReadMemStats(&memory)
		if memory.HeapInuse > peak {
			peak = memory.HeapInuse
			c.note("heap", fmt.Sprint(peak))
		}
	}
}

var (
	errOutage    = errors.New("the dependency is down")
	quickRetries = []time.Duration{200 * time.Millisecond, 500 * time.Millisecond, time.Second}
)

func (c *child) outer(h message.HandlerFunc) message.HandlerFunc {
	return func(msg *message.Message) ([]*message.Message, error) {
		c.reach("before the claim", msg.UUID)
		outputs, err := h(msg)
		if err == nil {
			c.note("settled", msg.UUID)
			c.reach("after completion", msg.UUID)
		}
		return outputs, err
	}
}

func (c *child) handle(msg *message.Message) error {
	c.reach("before the effect", msg.UUID)
	if _, err := os.Stat(c.Outage); err == nil {
		return errOutage
	}
	if c.FailEvery > 0 && c.runs.Add(1)%int64(c.FailEvery) == 0 {
		return errors.New("a passing failure")
	}
	if c.Gate != "" {
		c.note("waiting", msg.UUID)
		for _, err := os.Stat(c.Gate); err != nil; _, err = os.Stat(c.Gate) {
			time.Sleep(50 * time.Millisecond)
		}
	}
	time.Sleep(c.Work + time.Duration(len(msg.Payload)>>20)*c.WorkPerMiB)
	if err := msg.Context().Err(); err != nil {
		return err
	}
	c.note("effect", msg.UUID)
	c.reach("after the effect", msg.UUID)
	return nil
}

func (c *child) publisher() *publisher.Publisher {
	p, err := publisher.New(publisher.Config{URL: c.AMQP})
	check(err)
	return p
}

func (c *child) router(config consumer.Config, guard *dedup.Guard) testenv.Runner {
	subscriber, err := consumer.NewSubscriber(config)
	check(err)
	router := testenv.NewRouter(testenv.Package)
	router.AddMiddleware(c.outer, guard.Middleware)
	router.AddHandler(c.Queue, c.Queue, subscriber, c.Queue+"_out", dyingPublisher{c.publisher(), c}, func(msg *message.Message) ([]*message.Message, error) {
		return []*message.Message{message.NewMessage("", []byte(msg.UUID))}, c.handle(msg)
	})
	return router
}

type dyingPublisher struct {
	message.Publisher
	child *child
}

func (p dyingPublisher) Publish(topic string, messages ...*message.Message) error {
	defer p.child.reach("after publishing", string(messages[0].Payload))
	return p.Publisher.Publish(topic, messages...)
}

func (c *child) inboxHandler(ctx context.Context) message.NoPublishHandlerFunc {
	db := c.Database.Open(testenv.Package, 16)
	in, err := inbox.New(ctx, db, inbox.Config{Namespace: "faults", Dialect: c.Database.Dialect})
	check(err)
	var events *outbox.Outbox
	if c.Outbox {
		events, err = outbox.New(ctx, db, outbox.Config{Dialect: c.Database.Dialect, Lease: c.Lease})
		check(err)
		go func() { check(events.Relay(ctx, c.publisher())) }()
	}
	insert := func(msg *message.Message, tx *sql.Tx) error {
		_, err := tx.Exec("INSERT INTO orders VALUES (" + msg.UUID + ")")
		if err == nil && events != nil {
			err = events.Add(msg.Context(), tx, c.Queue+"_out", message.NewMessage(dedup.StableKey(msg.Context()), []byte(msg.UUID)))
		}
		return err
	}
	if !c.Batch {
		return in.Handler(insert)
	}
	return in.BatchHandler(func(_ context.Context, messages []*message.Message, tx *sql.Tx) (err error) {
		for i := 0; err == nil && i < len(messages); i++ {
			err = insert(messages[i], tx)
		}
		return err
	})
}
