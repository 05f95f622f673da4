package sqlstore

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"maps"
	"sync"
	"time"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/sqldb"
)

const (
	// reviewEvery is how often a pool asks whether it still needs its reserve.
	// Neither a new limit nor a claim that expires is announced.
	reviewEvery = 100 * time.Millisecond
	// replaceAfter is when the reserve goes back to the *sql.DB, if that has room,
	// so that it too is subject to SetConnMaxLifetime.
	replaceAfter = time.Minute
	// deadlockAfter is how long a pool of two may stay full with no claim ending
	// before its reserve is taken to be the cause.
	deadlockAfter = 5 * time.Second
)

// pools has one pool for each *sql.DB, so that stores which share a *sql.DB
// reserve one connection between them.
var pools sqldb.Shared[*sql.DB, *pool]

// pool lends the store connections of a *sql.DB that handlers may be using too.
//
// While there are as many live claims as the *sql.DB may have connections, their
// handlers could take them all, and renewals would wait until the leases were
// lost. So for that time the pool reserves the connection that wrote the latest
// claim. With fewer claims it reserves none, as the handlers then leave one free
// or need it themselves. Calls that find the reserve busy use the *sql.DB.
type pool struct {
	db *sql.DB
	// idle holds the reserve while no call is using it. Whoever receives it must
	// pass it to giveBack, or call unreserve and close it.
	idle chan *sql.Conn

	mu       sync.Mutex
	claims   map[claim]time.Time // The values are when the claims expire.
	prunedAt time.Time
	lent     int // This counts the connections that calls are using.
	closed   bool

	reserve    *sql.Conn // It is nil if there is none.
	reservedAt time.Time
	failed     bool      // The reserve's latest call failed.
	progressAt time.Time // A claim ended, or the *sql.DB had room.
	deadlocked bool      // The reserve seems to have deadlocked a pool of two.
}

func joinPool(db *sql.DB) *pool {
	return pools.Join(db, &pool{db: db, idle: make(chan *sql.Conn, 1), claims: map[claim]time.Time{}})
}

// leave gives the reserve back once the last store has left. Calls that come
// later still get connections.
func (p *pool) leave() {
	if !pools.Leave(p.db) {
		return
	}
	p.mu.Lock()
	p.closed = true
	p.mu.Unlock()
	p.releaseIfUnneeded()
}

// borrow returns a connection, which the caller must pass to giveBack.
func (p *pool) borrow(ctx context.Context) (*sql.Conn, error) {
	conn, err := p.obtain(ctx)
	if err != nil {
		return nil, err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.lent++
	return conn, nil
}

// giveBack keeps conn as the reserve if one is needed, and otherwise closes it.
// The error is that of the call which used it.
func (p *pool) giveBack(conn *sql.Conn, err error) {
	p.mu.Lock()
	p.lent--
	keep := (p.reserve == nil || p.reserve == conn) && p.needsReserve() && !sqldb.ReadOnly(err)
	switch {
	case keep && p.reserve == nil:
		p.reserve = conn
		p.reservedAt = time.Now()
		p.progressAt = p.reservedAt
		time.AfterFunc(reviewEvery, func() { p.review(conn) })
	case !keep && p.reserve == conn:
		p.reserve = nil
	}
	if keep {
		p.failed = err != nil
		p.idle <- conn // There is one reserve, so there is room.
	}
	p.mu.Unlock()
	if !keep {
		sqldb.Release(conn, err)
	}
}

// noteClaims keeps track of the claims that are live after ops.
func (p *pool) noteClaims(ops []dedup.Op, replies []dedup.Reply) {
	now := time.Now()
	p.mu.Lock()
	defer p.mu.Unlock()
	for i, op := range ops {
		key := claim{op.ID, op.Owner}
		switch {
		case op.Verb == dedup.Complete, op.Verb == dedup.Release:
			delete(p.claims, key)
			p.progressAt = now
		case op.Verb == dedup.Claim && replies[i].Applied, op.Verb == dedup.Renew && replies[i].Applied:
			p.claims[key] = now.Add(op.TTL)
		}
	}
	p.pruneClaims(now)
}

// pruneClaims forgets claims that their owners abandoned. p.mu is held.
func (p *pool) pruneClaims(now time.Time) {
	if now.Sub(p.prunedAt) < reviewEvery {
		return
	}
	p.prunedAt = now
	maps.DeleteFunc(p.claims, func(_ claim, expires time.Time) bool { return now.After(expires) })
}

// needsReserve reads the limit each time, as it may be set at any time. A *sql.DB
// with no limit has no queue, and one of one has nothing to spare. p.mu is held.
func (p *pool) needsReserve() bool {
	limit := p.db.Stats().MaxOpenConnections
	if p.closed || limit < 2 || limit == 2 && p.deadlocked {
		return false
	}
	return len(p.claims) >= limit
}

// review runs for as long as conn is the reserve.
func (p *pool) review(conn *sql.Conn) {
	p.mu.Lock()
	if p.reserve != conn {
		p.mu.Unlock()
		return
	}
	p.pruneClaims(time.Now())
	// A pool of two leaves the handlers one connection, so a single handler that
	// needs two at once would wait for ever.
	stats := p.db.Stats()
	if !isFull(stats) {
		p.progressAt = time.Now()
	}
	if stats.MaxOpenConnections == 2 && time.Since(p.progressAt) > deadlockAfter {
		p.deadlocked = true
	}
	p.mu.Unlock()
	p.releaseIfUnneeded()
	time.AfterFunc(reviewEvery, func() { p.review(conn) })
}

// releaseIfUnneeded leaves a reserve that is in use to giveBack.
func (p *pool) releaseIfUnneeded() {
	p.mu.Lock()
	needed := p.needsReserve()
	p.mu.Unlock()
	if needed {
		return
	}
	select {
	case conn := <-p.idle:
		p.unreserve()
		_ = conn.Close()
	default:
	}
}

func (p *pool) unreserve() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.reserve = nil
}

// usable reports whether the reserve, which the caller has received, can serve
// another call. It makes the check that a *sql.DB makes of an idle connection.
func (p *pool) usable(ctx context.Context, conn *sql.Conn) bool {
	p.mu.Lock()
	failed := p.failed
	old := time.Since(p.reservedAt) > replaceAfter
	p.mu.Unlock()
	if failed || old && !isFull(p.db.Stats()) {
		return false
	}
	var resetErr error
	err := conn.Raw(func(driverConn any) error {
		if resetter, ok := driverConn.(driver.SessionResetter); ok {
			resetErr = resetter.ResetSession(ctx)
		}
		return nil // An error would close conn, and a handler would get its place.
	})
	return err == nil && resetErr == nil
}

// crowdedOut reports whether the *sql.DB is full, and not just of the store's
// own calls, which end soon.
func (p *pool) crowdedOut() bool {
	stats := p.db.Stats()
	p.mu.Lock()
	defer p.mu.Unlock()
	return isFull(stats) && stats.InUse > p.lent
}

func isFull(stats sql.DBStats) bool {
	return stats.MaxOpenConnections > 0 && stats.InUse >= stats.MaxOpenConnections
}
