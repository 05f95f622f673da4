package sqlstore

import (
	"context"
	"database/sql"
	"sync"
	"time"
)

const (
	// patience is how long a call waits for a connection like anybody else.
	patience = 50 * time.Millisecond
	// urgentRequests is how many requests it makes after that. A *sql.DB has no
	// priorities: it gives a free connection to a request picked at random. So
	// the way to be served next is to outnumber the handlers.
	urgentRequests = 512
	// dialGrace is how long a request outlives a call that got the reserve. It may
	// be opening a connection, which later calls will be glad of.
	dialGrace = time.Second
)

// obtain returns the reserve or a connection of the *sql.DB, whichever is free first.
func (p *pool) obtain(ctx context.Context) (*sql.Conn, error) {
	var unusable *sql.Conn
	select {
	case conn := <-p.idle:
		if p.usable(ctx, conn) {
			return conn, nil
		}
		unusable = conn
	default:
		if p.db.Stats().MaxOpenConnections == 0 {
			return p.db.Conn(ctx)
		}
	}

	requests := newConnRequests(ctx, p.db)
	defer requests.withdraw()
	if unusable != nil {
		p.replace(unusable, requests)
	}
	check := time.NewTicker(patience)
	defer check.Stop()
	for {
		select {
		case answer := <-requests.answers:
			return answer.conn, answer.err
		case conn := <-p.idle:
			if p.usable(ctx, conn) {
				return conn, nil
			}
			p.replace(conn, requests)
		case <-check.C:
			if p.crowdedOut() {
				requests.urge()
			}
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// replace closes the reserve only once requests are waiting for its place in the
// *sql.DB, which a handler would otherwise take and might keep for long.
func (p *pool) replace(reserve *sql.Conn, requests *connRequests) {
	p.unreserve()
	if isFull(p.db.Stats()) {
		requests.urge()
	}
	_ = reserve.Close()
}

// connRequests is one call's requests for a connection. The first answer serves
// the call, and any other connection goes straight back to the *sql.DB.
type connRequests struct {
	db      *sql.DB
	answers chan connAnswer

	cancelFirst context.CancelFunc
	wanted      context.Context // It ends when the call no longer needs an answer.
	endWanted   context.CancelFunc
	urged       bool
}

type connAnswer struct {
	conn *sql.Conn
	err  error
}

// newConnRequests makes the first request. The caller must call withdraw.
func newConnRequests(ctx context.Context, db *sql.DB) *connRequests {
	r := &connRequests{db: db, answers: make(chan connAnswer)}
	r.wanted, r.endWanted = context.WithCancel(ctx)
	first, cancel := context.WithCancel(context.WithoutCancel(ctx))
	r.cancelFirst = cancel
	go r.request(first)
	return r
}

func (r *connRequests) request(ctx context.Context) {
	conn, err := r.db.Conn(ctx)
	select {
	case r.answers <- connAnswer{conn, err}:
	case <-r.wanted.Done():
		if err == nil {
			_ = conn.Close()
		}
	}
}

// urge makes the urgent requests, once, and returns when they have all started.
func (r *connRequests) urge() {
	if r.urged {
		return
	}
	r.urged = true
	var started sync.WaitGroup
	started.Add(urgentRequests)
	for range urgentRequests {
		go func() {
			started.Done()
			r.request(r.wanted)
		}()
	}
	started.Wait()
}

func (r *connRequests) withdraw() {
	r.endWanted()
	time.AfterFunc(dialGrace, r.cancelFirst)
}
