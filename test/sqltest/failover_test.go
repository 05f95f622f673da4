package sqltest

import (
	"bytes"
	"context"
	"database/sql"
	"fmt"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/dedup/inbox"
	"github.com/watermilldedup/watermill-dedup/dedup/sqlstore"
	"github.com/watermilldedup/watermill-dedup/internal/testenv"
	"github.com/watermilldedup/watermill-dedup/internal/testenv/testdb"
)

// endpoint is a database's address, which a failover points at another host.
// Connections that are open stay with the host that they reached.
type endpoint struct {
	addr string
	host atomic.Pointer[string]
}

func startEndpoint(t *testing.T, host string) *endpoint {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	e := &endpoint{addr: listener.Addr().String()}
	e.host.Store(&host)
	relay := func(to, from net.Conn) {
		_, _ = io.Copy(to, from)
		_ = to.Close()
	}
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			server, err := net.Dial("tcp", *e.host.Load())
			if err != nil {
				_ = client.Close()
				continue
			}
			go relay(client, server)
			go relay(server, client)
		}
	}()
	return e
}

// behindEndpoint returns d at a new address, and a function after which the
// connections that were open get no answer and no reset. New ones work.
func behindEndpoint(t *testing.T, d testdb.Database) (_ testdb.Database, vanish func(), old *testenv.Proxy) {
	host := d.Addr
	old = testenv.StartProxy(t, host)
	e := startEndpoint(t, old.Addr)
	d.Addr = e.addr
	return d, func() {
		e.host.Store(&host)
		old.Mute.Store(true)
	}, old
}

// fill opens n of db's connections, and runs statement on each.
func fill(t *testing.T, db *sql.DB, n int, statement string) {
	for range n {
		conn, err := db.Conn(t.Context())
		require.NoError(t, err)
		defer conn.Close()
		_, err = conn.ExecContext(t.Context(), statement)
		require.NoError(t, err)
	}
}

// demote makes a connection refuse writes, as it does once its server has been replaced.
var demote = map[sqlstore.Dialect]string{sqlstore.Postgres: "SET default_transaction_read_only = on", sqlstore.MySQL: "SET SESSION TRANSACTION READ ONLY"}

// The pool's connections refuse writes, as they do once their server has been
// demoted, and new connections take them.
func TestConnectionsToAnOldPrimaryAreDropped(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, db *sql.DB) {
		in := newInbox(t, db, inbox.Config{Dialect: d.Dialect, Timeout: 20 * time.Second, PurgeInterval: -1})
		guard := testenv.NewGuard(t, newStore(t, db, sqlstore.Config{Dialect: d.Dialect, PurgeInterval: -1}), dedup.Config{Wait: 20 * time.Second})
		for name, handle := range map[string]message.HandlerFunc{
			"inbox": withoutOutputs(in.Handler(func(msg *message.Message, tx *sql.Tx) error { return effect(tx, msg.UUID) })),
			"store": guard.Middleware(func(*message.Message) ([]*message.Message, error) { return nil, nil }),
		} {
			fill(t, db, 8, demote[d.Dialect])
			_, err := handle(message.NewMessage(name, nil))
			assert.NoError(t, err, name)
		}
	}, testdb.Servers)
}

func TestHostThatVanishesStallsNoLaterBatch(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, direct *sql.DB) {
		d, vanish, old := behindEndpoint(t, d)
		db := d.Open(t, 8)
		in := newInbox(t, db, inbox.Config{Dialect: d.Dialect, PurgeInterval: -1})
		fill(t, db, 3, "SELECT 1")
		running, vanished := make(chan struct{}, 2), make(chan struct{})
		handle := in.BatchHandler(func(_ context.Context, all []*message.Message, tx *sql.Tx) error {
			err := effect(tx, all[0].UUID)
			running <- struct{}{}
			<-vanished
			return err
		})
		var stranded sync.WaitGroup
		defer stranded.Wait()
		defer old.Cut()
		for i := range 2 {
			stranded.Go(func() { _ = handle(message.NewMessage(fmt.Sprint(i), nil)) })
			<-running
		}
		vanish()
		close(vanished)

		// Both batches now wait for their commits, and the idle connection is dead too.
		ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
		defer cancel()
		require.NoError(t, handle(message.NewMessageWithContext(ctx, "later", nil)))
		assert.Equal(t, 1, testdb.Count(t, direct, fmt.Sprintf("SELECT count(*) FROM effects WHERE name = '%x'", "later")))
	}, testdb.Servers)
}

// MySQL's driver takes no context for COMMIT.
func TestTimeoutEndsACommitThatGetsNoAnswer(t *testing.T) {
	testdb.Each(t, func(t *testing.T, d testdb.Database, direct *sql.DB) {
		d, vanish, old := behindEndpoint(t, d)
		in := newInbox(t, d.Open(t, 8), inbox.Config{Dialect: d.Dialect, Timeout: 2 * time.Second, PurgeInterval: -1})
		defer old.Cut()
		old.LoseReply(func(request []byte) bool {
			if commitRequest(request) {
				vanish()
			}
			return false
		})
		result := make(chan error, 1)
		go func() {
			_, err := in.Do(t.Context(), dedup.Call{Key: "a"}, effecting("a", "", nil))
			result <- err
		}()
		select {
		case err := <-result:
			require.NoError(t, err, "the commit happened, and the new host can tell")
		case <-time.After(30 * time.Second):
			t.Fatal("it is still waiting")
		}
		assertEffects(t, direct, 1)
	}, testdb.Servers)
}

func commitRequest(request []byte) bool {
	return bytes.Contains(bytes.ToUpper(request), []byte("COMMIT"))
}
