package inboxcore

import (
	"context"
	"fmt"
	"time"

	"github.com/watermilldedup/watermill-dedup/dedup"
	"github.com/watermilldedup/watermill-dedup/internal/record"
	"github.com/watermilldedup/watermill-dedup/internal/sqldb"
)

// Inspect reads a marker. A pending one is absent.
func (in *Inbox[T]) Inspect(ctx context.Context, scope, key string) (dedup.Status, error) {
	status, _, err := in.readMarker(ctx, dedup.ID{Namespace: in.config.Namespace, Scope: scope, Key: key})
	return status, err
}

// Forget deletes a marker, and reports whether there was one.
func (in *Inbox[T]) Forget(ctx context.Context, scope, key string) (bool, error) {
	id := dedup.ID{Namespace: in.config.Namespace, Scope: scope, Key: key}
	if err := id.Validate(); err != nil {
		return false, err
	}
	deleted := 0
	err := sqldb.Retry(ctx, func() (err error) {
		deleted, err = in.table.Write(ctx, in.table.Query("DELETE FROM ", in.table.Name).WhereID([][]byte{sqldb.EncodeID(id)}).
			Add(" AND stamp >= 0 AND expires_at > ", in.table.Now))
		return err
	})
	if err != nil {
		return false, unstartedError{err}
	}
	return deleted > 0, nil
}

func (in *Inbox[T]) readMarker(ctx context.Context, id dedup.ID) (dedup.Status, record.Body, error) {
	if err := id.Validate(); err != nil {
		return dedup.Status{}, record.Body{}, err
	}
	var stamp, left int64
	var data []byte
	err := sqldb.Retry(ctx, func() error {
		marker := in.table.Select("stamp, expires_at - "+in.table.Now+", data", in.table.Name, [][]byte{sqldb.EncodeID(id)})
		return in.table.Read(ctx, marker, func() {}, &stamp, &left, &data)
	})
	if err != nil {
		return dedup.Status{}, record.Body{}, unstartedError{err}
	}
	if left <= 0 || stamp < 0 {
		return dedup.Status{}, record.Body{}, nil
	}
	body, err := record.Decode(data)
	if err != nil {
		return dedup.Status{}, record.Body{}, fmt.Errorf("%w: %w", dedup.ErrCorrupt, err)
	}
	return dedup.Status{State: dedup.Done, TTL: time.Duration(left) * time.Millisecond, Result: body.Result(), Size: len(data)}, body, nil
}
