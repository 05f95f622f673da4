package sqldb

import (
	"context"
	"log/slog"
	"math"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/watermilldedup/watermill-dedup/internal/clock"
)

const (
	// purgeBatch is how many rows a step deletes for each unit of its width.
	purgeBatch   = 1000
	purgeTimeout = 30 * time.Second
	// maxPurgeWidth is the most batches in a step. On MySQL each takes a connection.
	maxPurgeWidth = 4
	// maxRest is the longest rest after a step, as a multiple of the step's own time.
	maxRest = 19
	// unindexedExpiry keeps the planner off the expiry index.
	unindexedExpiry = "expires_at + 0"
)

// purge deletes what has expired, about once an interval. Replicas drift apart by chance.
func (h *Handle) purge(ctx context.Context, interval time.Duration, log *slog.Logger) {
	defer close(h.stopped)
	if interval < 0 {
		return
	}
	for pause := rand.N(interval); clock.Sleep(ctx, pause); pause = interval/2 + rand.N(interval) {
		if err := h.purgeBacklog(ctx); err != nil && ctx.Err() == nil {
			log.Warn("dedup: cannot purge expired rows", "table", h.Name, "error", err)
		}
	}
}

// purgeBacklog deletes expired rows in steps, oldest first, until a step finds
// few. It may have lost some to a new claim, or all to another replica.
func (h *Handle) purgeBacklog(ctx context.Context) error {
	// Each step starts where the last one ended, as deleted rows stay in the index for a while.
	from := int64(math.MinInt64)
	pace := purgePace{
		width: 1, maxWidth: h.FairShare(maxPurgeWidth),
		exclusive: h.Writers == 1 || h.DB.Stats().MaxOpenConnections == 1,
	}
	for {
		start := time.Now()
		expiries, err := h.purgeStep(ctx, from, pace.width*purgeBatch)
		if err != nil || len(expiries) < purgeBatch/2 {
			return err
		}
		from = slices.Max(expiries)
		span := time.Duration(from-slices.Min(expiries)) * time.Millisecond
		if !clock.Sleep(ctx, pace.after(time.Since(start), span)) {
			return nil
		}
	}
}

// purgePace has a purge delete rows at least twice as fast as they expired. So it
// gains on any backlog, and takes no more from other traffic than it needs for that.
type purgePace struct {
	width     int // This is how many batches the next step deletes.
	maxWidth  int
	exclusive bool // Nobody else can write during a step.
}

// after returns the rest that follows a step, whose rows expired over span.
func (p *purgePace) after(took, span time.Duration) time.Duration {
	rest := min(span/2-took, maxRest*took)
	switch {
	case p.exclusive:
		return max(rest, took)
	case rest < 0:
		p.width = min(p.width+1, p.maxWidth)
	case rest > took:
		p.width = max(p.width-1, 1)
	}
	return rest
}

// purgeStep deletes up to limit of the oldest rows that expired at from or later,
// and returns when each of them did.
func (h *Handle) purgeStep(ctx context.Context, from int64, limit int) (expiries []int64, err error) {
	ctx, cancel := context.WithTimeout(ctx, purgeTimeout)
	defer cancel()
	deleteOldest := h.deleteOldestByID
	if h.rowAddresses {
		deleteOldest = h.deleteOldestByAddress
	}
	err = Retry(ctx, func() error {
		expiries, err = deleteOldest(ctx, from, limit)
		return err
	})
	return expiries, err
}

// selectOldest appends a query for columns of the rows that a step deletes.
func (h *Handle) selectOldest(q *Query, columns string, from int64, limit int) *Query {
	return q.Add("SELECT ", columns, " FROM ", h.Name, " WHERE expires_at >= ").Int(from).
		Add(" AND expires_at <= ", h.Now, " ORDER BY expires_at LIMIT ", strconv.Itoa(limit))
}

// deleteOldestByAddress never reads the primary key's index, of which a large table
// has little in the cache. It passes over locked rows: it takes them in another order
// than other writers do, so waiting could deadlock.
func (h *Handle) deleteOldestByAddress(ctx context.Context, from int64, limit int) (expiries []int64, err error) {
	statement := h.selectOldest(h.Query("WITH oldest AS ("), "ctid, expires_at", from, limit).Add(" FOR UPDATE SKIP LOCKED)")
	statement.Add(" DELETE FROM ", h.Name, " WHERE ctid = ANY(ARRAY(SELECT ctid FROM oldest))")
	// Each partition of a table has a row at the same address, which may be younger, or live.
	statement.Add(" AND ", unindexedExpiry, " <= (SELECT max(expires_at) FROM oldest) RETURNING expires_at")
	var expiry int64
	err = h.Read(ctx, statement, func() { expiries = append(expiries, expiry) }, &expiry)
	return expiries, err
}

// deleteOldestByID reads first, so that it locks no range of the expiry index. Its
// batches run at once, as each mostly waits for the disk.
func (h *Handle) deleteOldestByID(ctx context.Context, from int64, limit int) (expiries []int64, err error) {
	var id []byte
	var ids [][]byte
	var expiry int64
	err = h.Read(ctx, h.selectOldest(h.Query(), "id, expires_at", from, limit), func() {
		ids = append(ids, id)
		expiries = append(expiries, expiry)
	}, &id, &expiry)
	if err != nil {
		return nil, err
	}
	var batches errgroup.Group
	var deleted atomic.Int64
	for batch := range slices.Chunk(ids, purgeBatch) {
		batches.Go(func() error {
			count, err := h.Write(ctx, h.DeleteExpired(batch))
			deleted.Add(int64(count))
			return err
		})
	}
	if err := batches.Wait(); err != nil || deleted.Load() == 0 {
		return nil, err
	}
	return expiries, nil
}

// DeleteExpired returns a statement that deletes those of ids that are still
// expired when it reaches them.
func (h *Handle) DeleteExpired(ids [][]byte) *Query {
	return h.Query("DELETE FROM ", h.Name).WhereID(ids).Add(" AND ", unindexedExpiry, " <= ", h.Now)
}
