package inbox

import (
	"context"
	"fmt"
	"time"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/record"
	"github.com/watermilldedup/watermill-dedup/internal/sqldb"
)

// Inspect reads a marker without changing it. A marker is done as soon as it can
// be seen, so work that is still running is absent. Its errors are those of
// [dedup.Guard.Inspect].
func (in *Inbox) Inspect(ctx context.Context, scope, key string) (dedup.Status, error) {
	status, _, err := in.readMarker(ctx, dedup.ID{Namespace: in.config.Namespace, Scope: scope, Key: key})
	return status, err
}

// Forget deletes a marker so that its work can run again, and reports whether
// there was one. A Guard in front of the Inbox must forget the key too.
func (in *Inbox) Forget(ctx context.Context, scope, key string) (bool, error) {
	id := dedup.ID{Namespace: in.config.Namespace, Scope: scope, Key: key}
	if err := id.Validate(); err != nil {
		return false, err
	}
	deleted := 0
	err := sqldb.Retry(ctx, func() (err error) {
		deleted, err = in.table.Write(ctx, in.table.Query("DELETE FROM ", in.table.Name).WhereID([][]byte{sqldb.EncodeID(id)}).
			Add(" AND expires_at > ", in.table.Now))
		return err
	})
	if err != nil {
		return false, unstartedError{err}
	}
	return deleted > 0, nil
}

func (in *Inbox) readMarker(ctx context.Context, id dedup.ID) (dedup.Status, record.Body, error) {
	if err := id.Validate(); err != nil {
		return dedup.Status{}, record.Body{}, err
	}
	var left int64
	var data []byte
	err := sqldb.Retry(ctx, func() error {
		return in.table.Select("expires_at - "+in.table.Now+", data", in.table.Name, [][]byte{sqldb.EncodeID(id)}).
			Each(ctx, in.table.DB, func() {}, &left, &data)
	})
	if err != nil {
		return dedup.Status{}, record.Body{}, unstartedError{err}
	}
	if left <= 0 {
		return dedup.Status{}, record.Body{}, nil
	}
	body, err := record.Decode(data)
	if err != nil {
		return dedup.Status{}, record.Body{}, fmt.Errorf("%w: %w", dedup.ErrCorrupt, err)
	}
	return dedup.Status{State: dedup.Done, TTL: time.Duration(left) * time.Millisecond, Result: body.Result(), Size: len(data)}, body, nil
}
